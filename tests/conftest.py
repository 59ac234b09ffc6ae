import os
import shutil
import uuid
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import settings

import raymerge
from benchmarks.cluster.azure_server import azure_server, has_azure_server
from benchmarks.cluster.s3_server import BUCKET, has_s3_server, s3_server
from raymerge.report.progress import silence_libraries
from raymerge.runtime import executors
from raymerge.runtime.session import ray_session
from raymerge.storage.remote.bucket import BucketPath
from tests import suites
from tests.helpers import on_ray

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")


def pytest_runtest_setup(item):
    if scorer := item.get_closest_marker("gpu"):
        count = scorer.kwargs.get("count", 1)
        if torch.cuda.device_count() < count:
            pytest.skip(f"needs {count} CUDA device(s)")


@pytest.fixture(scope="session", autouse=True)
def private_store(tmp_path_factory):
    silence_libraries()
    os.environ["RAYMERGE_STORE"] = str(tmp_path_factory.mktemp("store"))
    os.environ.pop("RAY_ADDRESS", None)


@pytest.fixture(scope="session")
def s3():
    """The variables that lead to a real S3-compatible server, or none where there is no MinIO."""
    with s3_server() if has_s3_server() else nullcontext({}) as variables:
        yield variables


@pytest.fixture
def bucket(s3):
    if not s3:
        pytest.skip("needs minio on the PATH")
    return BucketPath(BUCKET, uuid.uuid4().hex)


@pytest.fixture(scope="session")
def azure():
    if not has_azure_server():
        pytest.skip("needs azurite-blob on the PATH")
    with azure_server():
        yield


@pytest.fixture(params=["s3", "azure"])
def any_bucket(request):
    if not request.getfixturevalue(request.param) and request.param == "s3":
        pytest.skip("needs minio on the PATH")
    return BucketPath(BUCKET, uuid.uuid4().hex, request.param[:2])


@pytest.fixture(scope="session", autouse=True)
def in_this_process():
    """Commands start no Ray and use none, unless a test asks for `cluster` or enters `on_ray`."""
    with mock.patch.object(executors, "_uses_ray", lambda *_: False):
        yield


@pytest.fixture(scope="session")
def running_ray(s3):
    """One real Ray for the whole session, started the way that a user's run starts it."""
    with ray_session():
        yield


@pytest.fixture
def cluster(running_ray):
    with on_ray():
        yield


@pytest.fixture(scope="session")
def text_job(tmp_path_factory):
    return suites.build_classification(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="session")
def generation_job(tmp_path_factory):
    return suites.build_generation(tmp_path_factory.mktemp("generation"))


@pytest.fixture
def own_job(text_job, tmp_path):
    """A copy of the classification suite that a test may change."""
    return shutil.copytree(text_job.parent, tmp_path / "suite") / "job.yaml"


@pytest.fixture(scope="session")
def text_run(running_ray, text_job, tmp_path_factory):
    out = tmp_path_factory.mktemp("runs") / "text"
    overrides = {"resources.workers": 2, "resources.cpus": 1, "store": str(out.parent / "store")}
    with on_ray():
        raymerge.search(text_job, out, overrides=overrides)
    return out
