"""Calling the optional libraries that scorers come from."""

import importlib
import io
import logging
import random
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from importlib import util
from typing import Any
from unittest import mock

from raymerge.errors import RaymergeError


def require(module: str) -> None:
    if not util.find_spec(module):
        raise RaymergeError(
            f"this needs {module}, which isn't installed. Install raymerge's `llm` extra."
        )


def library(module: str) -> Any:
    require(module.partition(".")[0])
    return importlib.import_module(module)


@contextmanager
def lm_eval_contained() -> Iterator[None]:
    """Keep lm-eval quiet and repeatable, and in contact with nothing but the hub."""
    require("lm_eval")
    logging.getLogger("lm_eval").setLevel(logging.ERROR)
    library("datasets").disable_progress_bars()
    library("langdetect").DetectorFactory.seed = 0
    # Some tasks shuffle their choices, or fill in an instruction, from the global generator.
    state = random.getstate()
    random.seed(0)
    try:
        with (
            # Left alone, these fetch a tokenizer from GitHub and report each load to a bucket.
            mock.patch("nltk.download"),
            mock.patch("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False),
            mock.patch("lm_eval.api.task.tqdm", lambda items, **_: items),
            # IFEval would say that it has downloaded that tokenizer.
            redirect_stdout(io.StringIO()),
        ):
            yield
    except LookupError as error:
        if "punkt" not in str(error):
            raise
        raise RaymergeError(
            "counting sentences needs NLTK's data. Run `python -m nltk.downloader punkt_tab` "
            "on each node."
        ) from None
    finally:
        random.setstate(state)
