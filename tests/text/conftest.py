import pytest


@pytest.fixture
def save(tmp_path):
    """Write text or bytes to a file of this name, exactly as given."""

    def write(name, content):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write
