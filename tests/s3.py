"""A real S3 server on this machine: MinIO, which conda-forge has as `minio-server`."""

import contextlib
import os
import shutil
import socket
import subprocess
from unittest import mock

import fsspec
import pytest

from tests.processes import wait_until

_USER, _PASSWORD = "truemesh", "only-for-tests"


@contextlib.contextmanager
def s3_server(folder):
    """Yields the file system, which has the bucket `s3://bucket`. The environment points new processes to it."""
    if not (program := shutil.which("minio")):
        pytest.fail("This test needs `minio` on the PATH. conda-forge has it as minio-server.")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    of_server = {"MINIO_ROOT_USER": _USER, "MINIO_ROOT_PASSWORD": _PASSWORD, "MINIO_UPDATE": "off", "HOME": str(folder)}
    of_clients = {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": _USER,
        "AWS_SECRET_ACCESS_KEY": _PASSWORD,
        "AWS_EC2_METADATA_DISABLED": "true",
    }
    command = [program, "server", str(folder / "objects"), "--address", f"127.0.0.1:{port}", "--quiet"]
    server = subprocess.Popen(command, env=os.environ | of_server | {"MINIO_BROWSER": "off"}, stdout=subprocess.DEVNULL)
    try:
        with mock.patch.dict(os.environ, of_clients):
            # fsspec would hand out the file system of the server before.
            fsspec.get_filesystem_class("s3").clear_instance_cache()
            storage = fsspec.filesystem("s3")
            wait_until(lambda: _makes_bucket(storage), seconds=60)
            yield storage
    finally:
        server.kill()
        server.wait()


def _makes_bucket(storage):
    with contextlib.suppress(Exception):  # until the server is up
        storage.mkdir("bucket")
        return True
    return False
