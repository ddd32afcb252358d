"""Hooks for MkDocs. They fill the reference pages from the source, and add the README and the examples to the site."""

import dataclasses
import inspect
import re
import textwrap
from pathlib import Path

import typer
from mkdocs.structure.files import File

import samerun as sr
from samerun.cli.describe import defaults_of
from samerun.cli.main import app
from samerun.config.keys import keys_of
from samerun.config.recipe import BUILT_IN, Recipe

ROOT = Path(__file__).parents[2]

# The other methods of these classes serve the trainer itself, and are not public.
METHODS = {
    sr.Trainer: "fit evaluate predict find_lr run terminate gather samples_to_come watch runtime",
    sr.Engine: "run on add_event_handler remove_event_handler has_event_handler register_events has_registered_events "
    "fire_event register terminate terminate_epoch interrupt set_data state_dict load_state_dict state_dict_user_keys",
    sr.Update: "backward step map batch",
    sr.Handler: " ".join(name for name in vars(sr.Handler) if inspect.isfunction(getattr(sr.Handler, name))),
    sr.handlers.EarlyStopping: "attach",
    sr.handlers.ProgressBar: "attach log_message",
    sr.handlers.Tracker: "open write saved ended close attach",
    sr.metrics.Metric: "reset update compute attach detach is_attached state_dict load_state_dict",
}
SECTIONS = {sr.Runtime: "runtime", sr.Checkpoints: "checkpoints"}  # of a config, which describes the same options


def python_names():
    for module in (sr, sr.handlers, sr.metrics):
        yield f"## {module.__name__}"
        for name in sorted(module.__all__, key=str.lower):
            if not inspect.ismodule(thing := getattr(module, name)):
                yield from described(name, thing, "###")
                for method in METHODS.get(thing, "").split():
                    yield from described(f"{name}.{method}", getattr(thing, method), "####")


def described(name, thing, heading):
    yield f"{heading} `{name}`"
    is_data = inspect.isclass(thing) and issubclass(thing, sr.Section | sr.EventEnum | sr.Update | Exception | dict)
    if callable(thing) and not is_data:
        given = [each for each in inspect.signature(thing).parameters.values() if each.name != "self"]
        plain = inspect.Signature([each.replace(annotation=each.empty) for each in given])
        call = textwrap.fill(name + re.sub(r"<(function|class) .*?>", "...", str(plain)), 76, subsequent_indent="    ")
        yield f"```python\n{call}\n```"
    yield inspect.getdoc(thing) or ""
    if thing is sr.Events:
        yield ", ".join(f"`{event.name}`" for event in sr.Events)
    if section := SECTIONS.get(thing):
        keys, options = keys_of(sr.Config), [each.name for each in dataclasses.fields(thing) if each.init]
        meanings = (keys[f"{section}.{option}"].description.replace("null", "None") for option in options)
        yield table(["Option", "Meaning"], zip(map(code, options), meanings, strict=True))


def config_keys():
    shared = rows_of(sr.Config)
    yield "## Every recipe"
    yield table(["Key", "Default", "Meaning"], shared)
    for name in BUILT_IN:
        recipe = Recipe.load(name)
        yield from (f"## `{name}`", inspect.getdoc(recipe.build))
        yield table(["Key", "Default", "Meaning"], [row for row in rows_of(recipe.schema) if row not in shared])


def rows_of(schema):
    defaults = defaults_of(schema)
    keys = {key: field for key, field in keys_of(schema).items() if key not in ("data", "model")}
    return [(code(key), code(defaults[key]), field.description) for key, field in keys.items()]


def commands():
    for name, command in typer.main.get_command(app).commands.items():
        arguments = [each.metavar for each in command.params if each.param_type_name == "argument"]
        yield from (f"## `{name}`", f"```text\nsamerun {name} {' '.join(arguments)}\n```", command.help)
        spelled = ((each.opts if each.param_type_name == "option" else [], each) for each in command.params)
        rows = [(code(" ".join([*flags, each.metavar or ""]).strip()), each.help or "") for flags, each in spelled]
        yield table(["Argument", "Meaning"], rows)


def table(head, rows):
    escaped = ([*row[:-1], row[-1].replace("<", "&lt;")] for row in rows)
    return "\n".join(f"| {' | '.join(row)} |" for row in (head, ["---"] * len(head), *escaped))


def code(text):
    return f"`{text}`"


PAGES = {"reference/python.md": python_names, "reference/keys.md": config_keys, "reference/commands.md": commands}


def on_files(files, config):
    files.append(File.generated(config, "index.md", content=(ROOT / "README.md").read_text().replace("](docs/", "](")))
    files.append(File.generated(config, "tables.css", content=".md-typeset td code { word-break: normal; }"))
    for path in (ROOT / "examples").rglob("*.*"):
        if path.suffix != ".pyc":
            files.append(File.generated(config, path.relative_to(ROOT).as_posix(), abs_src_path=str(path)))
    return files


def on_page_markdown(markdown, page, **_):
    if generate := PAGES.get(page.file.src_uri):
        return "\n\n".join([markdown.partition("\n\n*")[0], *generate()])
    return markdown.replace("](../examples/", "](examples/")
