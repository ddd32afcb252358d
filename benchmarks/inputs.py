"""Where the benchmarks find real data and tokenizers: in the bundle if there is one, which needs no network."""

from pathlib import Path

BUNDLE = Path(__file__).parents[1] / "gpu-bundle"
DATA = Path(__file__).parents[2] / "shared" / "data"

CHATS, PERSONAS, PLAYS = "chat/messages_multiturn.jsonl", "personachat/personachat.json", "tinyshakespeare/input.txt"
PAIRS, POLITENESS = "preferences/pairs_multiturn.json", "preferences/politeness.jsonl"
GPT2, SMOLLM2 = "openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"


def data(name):
    for folder in (BUNDLE / "data", DATA):
        if (folder / name).exists():
            return folder / name
    raise SystemExit(f"This needs {DATA / name}.")


def tokenizer(name, **options):
    import transformers

    packed = BUNDLE / "tokenizers" / name
    return transformers.AutoTokenizer.from_pretrained(packed if packed.exists() else name, **options)
