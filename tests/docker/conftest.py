import tempfile

import pytest

from tests.docker.hosts import require
from tests.docker.pool import Pool


@pytest.fixture(scope="session")
def pool():
    require("/usr/sbin/sshd", "ssh", "ip")
    # Not pytest's own folder, whose paths are too long for a socket.
    with tempfile.TemporaryDirectory() as folder, Pool(folder) as started:
        started.start()
        yield started
