"""The Hugging Face hub, and its cache for when the hub cannot be reached."""

import re
from contextlib import suppress
from pathlib import Path

from airflow_provider_rayllm.errors import ConfigError, StorageError, describe
from airflow_provider_rayllm.spec.access import Access

_TIMEOUT_SECONDS = 20
_TOKEN_HINT = "give a token that may read it, in hf_conn_id or HF_TOKEN"


def resolve(name: str, access: Access, revision: str | None) -> tuple[str, dict[str, int | None]]:
    """The commit that ``revision`` stands for, and the size of each of its files."""
    try:
        from huggingface_hub import HfApi, constants, errors
    except ModuleNotFoundError:  # vLLM brings it, and a head node needs no vLLM
        raise ConfigError(
            f"{name} is no local folder, and looking for it on the Hugging Face hub needs huggingface_hub "
            "where the job starts. Run `pip install huggingface_hub` on the head node."
        ) from None

    cached = cached_snapshot(name, revision)
    try:
        if constants.HF_HUB_OFFLINE:
            raise ConnectionError("HF_HUB_OFFLINE is set")
        api = HfApi(token=access.secrets.hf_token)
        info = api.model_info(name, revision=revision, files_metadata=True, timeout=_TIMEOUT_SECONDS)
        if info.gated and not (cached and cached.name == info.sha):
            api.auth_check(name)  # anyone may read a gated model's description
    except errors.GatedRepoError:
        raise ConfigError(f"{name} is gated. Accept its terms on the hub, and {_TOKEN_HINT}.") from None
    except errors.RevisionNotFoundError:
        raise ConfigError(f"{name} has no revision {revision!r} on the Hugging Face hub.") from None
    except Exception as error:
        if cached:
            return cached.name, _sizes(cached)
        status = getattr(getattr(error, "response", None), "status_code", None)
        if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
            raise ConfigError(
                f"{name} is neither a local folder nor on the Hugging Face hub. Check the name; "
                f"if it is private, {_TOKEN_HINT}."
            ) from None
        kind = ConfigError if constants.HF_HUB_OFFLINE else StorageError
        raise kind(
            f"{name} is neither a local folder nor in the Hugging Face cache, and the hub cannot be "
            f"reached ({access.secrets.redact(describe(error))}). Download it first, or give a folder."
        ) from None
    on_disk = _sizes(cached) if cached and cached.name == info.sha else {}
    return info.sha, {file.rfilename: file.size or on_disk.get(file.rfilename) for file in info.siblings}


def download(name: str, access: Access, commit: str, files: list[str]) -> str:
    """The folder with these files. The hub's client locks each, so a node downloads it once."""
    from huggingface_hub import hf_hub_download

    try:
        found = [
            hf_hub_download(name, file, revision=commit, token=access.secrets.hf_token) for file in files
        ]
    except Exception as error:
        raise StorageError(f"Cannot download {name}: {access.secrets.redact(describe(error))}") from None
    return str(Path(found[0]).parent)


def cached_snapshot(name: str, revision: str | None) -> Path | None:
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE, "--".join(["models", *name.split("/")]))
    commit = revision or "main"
    if not re.fullmatch(r"[0-9a-f]{40}", commit):
        with suppress(OSError):
            commit = (repository / "refs" / commit).read_text().strip()
    snapshot = repository / "snapshots" / commit
    if snapshot.is_dir():
        return snapshot
    # A download by commit, as our workers make, records no branch.
    snapshots = [] if revision else list(repository.glob("snapshots/*"))
    return snapshots[0] if len(snapshots) == 1 else None


def _sizes(snapshot: Path) -> dict[str, int | None]:
    return {file.name: file.stat().st_size for file in snapshot.iterdir() if file.is_file()}
