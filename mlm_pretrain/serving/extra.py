"""The packages that only `serve` and `chat` need."""

from importlib.util import find_spec

from mlm_pretrain.common.errors import UserError


def require(command: str, *packages: str) -> None:
    if missing := [name for name in packages if find_spec(name) is None]:
        raise UserError(
            f"`{command}` needs the extra [serve], and this environment lacks {', '.join(missing)}. In the project's "
            f"folder, run `pip install '.[serve]'`, or use `./run.sh {command}`, which installs it."
        )
