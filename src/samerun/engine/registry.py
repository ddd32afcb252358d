"""The named objects whose state goes into an engine's checkpoints."""

from typing import Any, TypeVar

from samerun.base.errors import ConfigError

T = TypeVar("T")


class Registry(dict[str, Any]):
    def __init__(self) -> None:
        self.unclaimed: dict[str, Any] = {}  # loaded state of parts that are not registered yet

    def add(self, name: str, part: Any) -> None:
        if self.setdefault(name, part) is not part:
            raise ConfigError(f"Something else is registered as {name!r} already. Choose another name.")
        self._claim(name)

    def add_handler(self, handler: Any, detail: str = "", kind: type | None = None) -> None:
        """Register it under its class name, so that the order of attaching does not change a checkpoint."""
        if not any(part is handler for part in self.values()):
            stem = f"handlers/{(kind or type(handler)).__name__}" + (detail and f"({detail})")
            earlier = sum(name.partition("#")[0] == stem for name in self)
            self.add(f"{stem}#{earlier + 1}" if earlier else stem, handler)

    def of_kind(self, kind: type[T]) -> list[T]:
        return [part for part in self.values() if isinstance(part, kind)]

    def state_dict(self) -> dict[str, Any]:
        return {name: part.state_dict() for name, part in sorted(self.items()) if hasattr(part, "state_dict")}

    def template(self) -> dict[str, Any]:
        """A state dict whose tensors show how the saved ones must be sharded on loading."""
        with_state = {name: part for name, part in self.items() if hasattr(part, "state_dict")}
        return {name: getattr(part, "state_template", part.state_dict)() for name, part in with_state.items()}

    def load_state_dict(self, saved: dict[str, Any]) -> None:
        self.unclaimed = dict(saved)
        for name in list(self):
            self._claim(name)

    def _claim(self, name: str) -> None:
        if name in self.unclaimed and hasattr(self[name], "load_state_dict"):
            self[name].load_state_dict(self.unclaimed.pop(name))
