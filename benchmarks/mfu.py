"""The `lm` recipe on GPT-2 124M at 1,024 tokens. Any KEY=VALUE after the command changes the run."""

import random
import subprocess
import sys
import tempfile
from pathlib import Path

from race import spread

from samerun.tracking.history import read_lines

STEPS = 60
KEYS = [
    *("model.name=openai-community/gpt2", "model.pretrained=false", "data.max_length=1024", "data.valid_fraction=0"),
    *(f"model.config.{name}_pdrop=0" for name in ("attn", "embd", "resid")),
    *("train.batch_size=32", f"train.steps={STEPS}", "runtime.device=cuda", "runtime.mixed_precision=bf16"),
]

if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        words = random.Random(0).choices(Path(__file__).parents[1].joinpath("README.md").read_text().split(), k=10**6)
        Path(scratch, "words.txt").write_text(" ".join(words))
        places = [f"data.train={scratch}/words.txt", f"run_dir={scratch}/run"]
        if code := subprocess.call([sys.executable, "-m", "samerun", "train", "lm", *KEYS, *places, *sys.argv[1:]]):
            sys.exit(code)
        lines = [line for line in read_lines(Path(scratch, "run", "metrics.jsonl")) if "speed/mfu" in line]
    warm = lines[len(lines) // 3 :]
    print(f"\nTokens per second: {spread([line['speed/tokens_per_second'] for line in warm])}")
    print(f"MFU in %: {spread([100 * line['speed/mfu'] for line in warm])}")
