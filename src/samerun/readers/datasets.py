"""A Hugging Face data set, in a folder or on the Hub, as one Parquet file in the cache."""

import json
import re
from pathlib import Path
from typing import Any

from samerun.base.errors import ConfigError, DataError, SamerunError, install_hint, suggestion
from samerun.readers import progress
from samerun.readers.cache import CacheEntry, file_stamp
from samerun.readers.paths import files_in

_VERSION = 1  # bump it when the same data set gives another file
_ROWS_AT_ONCE = 1024


def resolved(path: Path, split: str) -> Path:
    """The Parquet file of a data set, of which `split` is read unless `path` names one. Any other path as it is."""
    source, subset, named = parts_of(path)
    content: Any = None  # a data set on the Hub is downloaded once, so a resume needs no network and sees no update
    if (source / "dataset_dict.json").is_file() or _is_one_split(source) or (named and source.is_dir()):
        content = [file_stamp(file) for file in files_in(source)]
    elif not is_on_hub(path):
        return path
    file = "-".join(filter(None, [source.name, subset, named or split])) + ".parquet"

    def write(folder: Path) -> dict[str, Any]:
        try:
            with progress.doing(f"Loading the data set {path}"):
                _write(_loaded(source, subset, named, split), folder / file)
        except SamerunError:
            raise
        except Exception as error:  # the library raises a different kind for each format and each fault
            raise DataError(f"Cannot load the data set {path}: {_problem(error, source)}") from None
        return {}

    entry = CacheEntry.of("datasets", [_VERSION, str(source), subset, named, split * (not named), content], write)
    return entry.folder / file


def parts_of(path: Path) -> tuple[Path, str | None, str | None]:
    """The source, the subset and the split of `SOURCE:SUBSET:SPLIT` or `SOURCE:SPLIT`."""
    match = re.fullmatch(r"([^:]+)(?::([^:]+))?:([\w.]+)", path.name)
    return (path, None, None) if not match or path.exists() else (path.with_name(match[1]), match[2], match[3])


def is_on_hub(path: Path) -> bool:
    """It must name a split, and start with no folder that is here, so that a mistyped path never goes to the Hub."""
    source, _, split = parts_of(path)
    return bool(split and re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(source))) and not source.parent.exists()


def _is_one_split(folder: Path) -> bool:
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def _loaded(source: Path, subset: str | None, named: str | None, usual: str) -> Any:
    datasets, split = _library(), named or usual
    if _is_one_split(source) and not named:
        return datasets.load_from_disk(source)
    if _is_one_split(source):
        raise DataError(f"{source} holds one data set, which has no splits. Leave out :{named}.")
    if (listed := source / "dataset_dict.json").is_file():
        if subset:
            raise DataError(f"{source} has no subsets. Write {source}:{split}.")
        _require_split(source, split, json.loads(listed.read_bytes())["splits"])
        return datasets.load_from_disk(source / split)
    builder = datasets.load_dataset_builder(str(source), subset)
    _require_split(source, split, builder.config.data_files or builder.info.splits)  # before the download
    builder.download_and_prepare()
    return builder.as_dataset(split)


def _library() -> Any:
    needed = f"A Hugging Face data set needs datasets 4 or later. {install_hint('datasets')}"
    try:
        import datasets
    except ImportError:
        raise ConfigError(needed) from None
    if int(datasets.__version__.partition(".")[0]) < 4:  # those can run a data set's own script
        raise ConfigError(needed)
    return datasets


def _require_split(source: Path, split: str, known: Any) -> None:
    if split not in (names := list(map(str, known))):
        raise DataError(f"{source} has no split {split!r}. {suggestion(split, names)} Put one last, after a colon.")


def _write(dataset: Any, file: Path) -> None:
    """Class labels become their names, and images that are only linked to are put into the file."""
    import datasets.table
    import pyarrow.parquet

    features, labels = dataset.features.copy(), {}
    for name, feature in dataset.features.items():
        if isinstance(inner := getattr(feature, "feature", feature), datasets.ClassLabel):
            labels[name] = inner.names
            features[name] = datasets.Value("string") if inner is feature else datasets.List(datasets.Value("string"))
    with pyarrow.parquet.ParquetWriter(file, features.arrow_schema) as writer:
        for rows in map(datasets.table.embed_table_storage, dataset.with_format("arrow").iter(_ROWS_AT_ONCE)):
            named = {name: _named(rows[name].to_pylist(), names) for name, names in labels.items()}
            writer.write_table(pyarrow.table({name: named.get(name, rows[name]) for name in features}, writer.schema))


def _named(label: Any, names: list[str]) -> Any:
    if isinstance(label, list):
        return [_named(each, names) for each in label]
    return None if label is None or label < 0 else str(names[label])  # -1 stands for no label


def _problem(error: Exception, source: Path) -> str:
    said = " ".join(str(error.__cause__ or error).partition("\nExample")[0].split()).rstrip(".")
    if isinstance(error, ConnectionError):
        return "the Hugging Face Hub cannot be reached. Check the network and HF_HUB_OFFLINE, or name a local copy."
    if type(error).__name__ == "DatasetNotFoundError":
        return f"{error} Check the name or, for a private or gated one, log in with `hf auth login` or set HF_TOKEN."
    if "scripts are no longer supported" in said:
        return "it is loaded by a script, and samerun runs no data set's code. Name a copy that has only data files."
    if re.match("BuilderConfig|Config name", said):
        return f"{said}. Name a subset, as in {source}:SUBSET:SPLIT."
    return f"{said}. Check that the datasets library can load it."
