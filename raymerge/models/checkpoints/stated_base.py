"""The base that experts name themselves, in their adapters' configs or their model cards."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import yaml
from huggingface_hub import hf_hub_download, metadata_load

from raymerge.config.job import ExpertSource
from raymerge.errors import RaymergeError
from raymerge.models.checkpoints.adapter import Adapter
from raymerge.models.checkpoints.checkpoint import Checkpoint
from raymerge.models.checkpoints.finder import Finder
from raymerge.models.checkpoints.hub_names import commit_of, split_hub_name
from raymerge.models.checkpoints.training_shards import require_gathered
from raymerge.storage.remote.hub_limit import HubLimitError, retrying_on_429

_CARD = "README.md"


class StatedBase(NamedTuple):
    checkpoint: Checkpoint | None
    #: Who names it, or why there is none, as a clause.
    reason: str


@dataclass(frozen=True)
class BaseFinder:
    finder: Finder
    #: The commit of each hub name, where an earlier start of the run has settled it.
    revisions: Mapping[str, str] = field(default_factory=dict)

    def expert(self, source: ExpertSource) -> Checkpoint | None:
        """Find an expert before the base is known, or return None for an adapter that needs it."""
        name, onto = source.checkpoint, source.onto
        model = self._find(onto.checkpoint, onto.revision) if onto else None
        revision = source.revision or self.revisions.get(name)
        found = self.finder.find_alone(name, revision, model, self.revisions)
        if found and found.config and self.finder.with_weights:
            require_gathered(found)
        return found

    def placed_expert(self, source: ExpertSource) -> Checkpoint:
        """Find an expert for a job with no base, refusing an adapter whose own model is missing."""
        if source.trained_on == "ancestor" or not (found := self.expert(source)):
            raise RaymergeError(
                f"{source.checkpoint} is an adapter, and the `base_model_name_or_path` in its "
                "config is no hub model that can be had, or folder as seen from the job file. "
                "Name the model that it is to change as the job's `base`."
            )
        return found

    def stated_by(self, sources: Sequence[ExpertSource]) -> StatedBase:
        """Return the base that the experts' configs and cards agree on, or the reason for none."""
        configs = replace(self, finder=replace(self.finder, with_weights=False))
        experts = {x: source for source in sources if (x := configs.expert(source))}
        adapters = [each for each in experts if isinstance(each, Adapter)]
        # `trained_on` and `onto` say that an adapter's model isn't the base.
        models = [x.base for x in adapters if not (experts[x].trained_on or experts[x].onto)]
        carded = [each for each in experts if not isinstance(each, Adapter)]
        named = {each: _base_in_card(each) for each in carded}
        # An adapter can't run without its model, where a card is only a note.
        if not models and (adapters or not carded or None in named.values()):
            silent = next((each for each in experts if not named.get(each)), None)
            return StatedBase(None, f"{silent or 'an adapter'} names no base")
        who = ["adapters' configs"] * bool(models) + ["model cards"] * any(named.values())
        names = {name: None for name in named.values() if name}
        if not models and len(set(map(str.casefold, names))) > 1:
            return StatedBase(None, f"the model cards name {' and '.join(names)}")
        try:
            models += [configs._find(name, None) for name in list(names)[: None if models else 1]]
            if len({model.folder for model in models}) > 1:
                listed = " and ".join(dict.fromkeys(map(str, models)))
                return StatedBase(None, f"the {' and '.join(who)} name {listed}")
            found = self._find(str(models[0]), commit_of(models[0]))
        except HubLimitError:
            raise
        except RaymergeError:
            wanted = next(iter(names), None) or models[0]
            return StatedBase(None, f"{wanted}, which the {' and '.join(who)} name, can't be had")
        return StatedBase(found, f"the {' and '.join(who)} name it")

    def _find(self, name: str, revision: str | None) -> Checkpoint:
        found = self.finder.find(name, revision or self.revisions.get(name))
        _ = found.config, self.finder.with_weights and found.tensors
        return found


def datasets_in_card(expert: Checkpoint) -> list[str]:
    """List the data sets that a model's card says it was trained on."""
    return _names_in_card(expert, "datasets")


def _base_in_card(expert: Checkpoint) -> str | None:
    """Return a model card's `base_model`, or None if it lists several, as a merge's card does."""
    names = _names_in_card(expert, "base_model")
    return names[0] if len(names) == 1 else None


def _names_in_card(expert: Checkpoint, key: str) -> list[str]:
    path = expert.folder / _CARD
    if expert.hub_name and not path.is_file():
        path = _download_card(expert.hub_name, commit_of(expert)) or path
    with suppress(OSError, ValueError, yaml.YAMLError):
        named = (metadata_load(path) or {}).get(key)
        return [
            x for x in (named if isinstance(named, list) else [named]) if x and isinstance(x, str)
        ]
    return []


def _download_card(name: str, commit: str | None) -> Path | None:
    # A subfolder's model is described by its repository's card.
    download = partial(hf_hub_download, split_hub_name(name)[0], _CARD, revision=commit)
    try:
        return Path(str(retrying_on_429(download)))
    except HubLimitError:
        raise
    except Exception:  # The hub's errors share no base class with its HTTP layer's.
        return None
