"""Resolves a name in a job to a whole model or an adapter, on disk or on the hub."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path, PureWindowsPath

from huggingface_hub import snapshot_download
from huggingface_hub.errors import GatedRepoError

from raymerge.config.values import beside_job
from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.adapter import Adapter, adapter_settings
from raymerge.models.checkpoints.checkpoint import ADAPTER_CONFIG, TEMPLATE_FILES, Checkpoint
from raymerge.models.checkpoints.hub_names import HUB_NAME, split_hub_name
from raymerge.models.checkpoints.open_clip import OPEN_CLIP_FILES, OpenClipWeights
from raymerge.models.checkpoints.training_shards import require_joined
from raymerge.models.checkpoints.weight_files import find_weight_files
from raymerge.storage.remote.bucket import as_storage_path, is_uri
from raymerge.storage.remote.downloads import download
from raymerge.storage.remote.hub_limit import HubLimitError, retrying_on_429

_HUB_WEIGHTS = ["model*.safetensors", "pytorch_model*.bin", "adapter_model.*", *OPEN_CLIP_FILES]
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.jinja", "*.py", "*.tiktoken", "[0-9]_*/*"]
_QUANTISED_COPY = re.compile(r"(-unsloth)?(-bnb)?-[48]bit$", re.IGNORECASE)


@dataclass(frozen=True)
class Finder:
    job_folder: Path
    trusted: bool = False
    with_weights: bool = True

    def find(
        self,
        name: str,
        revision: str | None,
        base: Checkpoint | None = None,
        onto: Checkpoint | None = None,
    ) -> Checkpoint:
        """Find the folder of this name beside the job, or else the model of this name on the hub.

        Without `base`, only a whole model will do, and with `onto` only an adapter.
        """
        path, hub_name = self._locate(name, revision)
        whole = Checkpoint(path, hub_name, self.trusted)
        is_clip = base is not None and base.config.model_type.startswith("clip")
        if path.is_file() and (not is_clip or path.suffix == ".gguf"):
            raise RaymergeError(f"{path} is a file. Name the full-precision checkpoint's folder.")
        if (path / ADAPTER_CONFIG).is_file() and not self._has_whole_model(path):
            if base is None:
                raise RaymergeError(
                    f"{whole} is an adapter. Name the model that it was trained on."
                )
            return Adapter(path, hub_name, self.trusted, base=onto or self._base_of(path, base))
        if onto:
            raise RaymergeError(f"`onto` is for adapters, and {whole} isn't one. Remove it.")
        is_open_clip = find_weight_files(path, OPEN_CLIP_FILES) and not self._has_whole_model(path)
        if base and (path.is_file() or is_open_clip):
            return OpenClipWeights(path, hub_name, base=base)
        return whole

    def find_alone(
        self, name: str, revision: str | None, onto: Checkpoint | None, revisions: Mapping[str, str]
    ) -> Checkpoint | None:
        """Find an expert in a job with no base, or None for an adapter whose model is missing."""
        path, hub_name = self._locate(name, revision)
        if onto or not (path / ADAPTER_CONFIG).is_file() or self._has_whole_model(path):
            return self.find(name, revision, onto, onto)
        named, pinned = _trained_on(path)
        model = self._whole_model(named, pinned or revisions.get(named)) if named else None
        return Adapter(path, hub_name, self.trusted, base=model) if model else None

    def _locate(self, name: str, revision: str | None) -> tuple[Path, str | None]:
        """Return the checkpoint's place on this machine, and its name if it is from the hub."""
        path = beside_job(name, self.job_folder)
        if is_uri(name):
            place = as_storage_path(name)
            path = place if isinstance(place, Path) else download(place, True, self.with_weights)
        if not path.exists():
            return self._download(name, revision, path), name
        require_joined(path)
        return path, None

    @staticmethod
    def _has_whole_model(folder: Path) -> bool:
        """Whether a folder has full weights, which may or may not have its adapter folded in."""
        is_whole = bool(find_weight_files(folder, ("model.safetensors", "pytorch_model.bin")))
        if is_whole and any(folder.glob("adapter_model.*")):
            raise RaymergeError(
                f"{folder} holds both an adapter and a whole model. Give each a folder of its own."
            )
        return is_whole

    def _base_of(self, adapter: Path, base: Checkpoint) -> Checkpoint:
        """Find the model that an adapter was trained on, which needn't be the job's base."""
        named, revision = _trained_on(adapter)
        if not named or named == base.hub_name:
            return base
        if not beside_job(named, self.job_folder).is_dir():
            # A path from the machine that trained it, or the hub name of a local copy.
            base_name = (base.hub_name or base.folder.name).rpartition("/")[2]
            parts = PureWindowsPath(named.casefold()).parts
            cached_as = f"models--{(base.hub_name or '').replace('/', '--')}"
            spellings = {x.removeprefix("meta-") for x in (parts[-1], base_name.casefold())}
            if len(spellings) == 1 or cached_as.casefold() in parts:
                return base
        if not (found := self._whole_model(named, revision)):
            raise RaymergeError(
                f"{adapter / ADAPTER_CONFIG}: it was trained on '{named}', which is missing or "
                f"quantised. If that is a form of {base}, put that in `base_model_name_or_path`."
            )
        return base if found.folder == base.folder else found

    def _whole_model(self, name: str, revision: str | None) -> Checkpoint | None:
        try:
            found = self.find(name, revision)
            _ = found.config, self.with_weights and found.tensors
        except HubLimitError:
            raise
        except RaymergeError:
            return None
        return found

    def _download(self, name: str, revision: str | None, missing: Path) -> Path:
        # A missing folder under one that exists is a typing mistake, which the hub need not see.
        is_under_one = "/" in name and (self.job_folder / name.partition("/")[0]).is_dir()
        if (is_under_one and not revision) or not HUB_NAME.fullmatch(name):
            raise RaymergeError(
                f"there is no folder {missing}. Paths are relative to the job file; "
                "for a hub model of this name, give it a `revision`, under `experts` or `base`."
            )
        small = _SMALL_FILES if self.with_weights else [ADAPTER_CONFIG, *TEMPLATE_FILES]
        small = [*small, *(["*.py"] if self.trusted else [])]
        repository, subfolder = split_hub_name(name)
        fetch = partial(snapshot_download, repository, revision=revision)
        try:
            for wanted in _HUB_WEIGHTS if self.with_weights else ["config.json"]:
                patterns = [f"{subfolder}/{each}".lstrip("/") for each in (*small, wanted)]
                snapshot = Path(retrying_on_429(partial(fetch, allow_patterns=patterns)), subfolder)
                if any(snapshot.glob(wanted)):
                    break
        except HubLimitError:
            raise
        except GatedRepoError:
            raise RaymergeError(
                f"'{repository}' is gated. Ask for access on its hub page, and log in with "
                "`hf auth login`."
            ) from None
        except Exception as error:  # The hub's errors share no base class with its HTTP layer's.
            raise RaymergeError(
                f"there is no folder {missing}, and the hub didn't give '{repository}' "
                f"({type(error).__name__}). Correct the name, or log in with `hf auth login`."
            ) from None
        if subfolder and not snapshot.is_dir():
            raise RaymergeError(f"'{repository}' has no model in '{subfolder}'. Correct the name.")
        return snapshot


def _trained_on(adapter: Path) -> tuple[str, str | None]:
    """Return the name and the revision of the model in an adapter's config."""
    settings = adapter_settings(adapter)
    named = str(settings.get("base_model_name_or_path") or "")
    # A QLoRA is folded into the weights that its 4-bit model was rounded from.
    return _QUANTISED_COPY.sub("", named), settings.get("revision")
