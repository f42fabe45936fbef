"""Files that several machines share: a folder, or a bucket that speaks S3."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from spar.errors import Unavailable, first_line
from spar.system.files import write_durably


class Store:
    """A file appears whole or not at all. One that is not there raises `FileNotFoundError`."""

    def __init__(self, place: Path | str) -> None:
        """A folder, or s3://BUCKET/PREFIX."""
        self._place, self._root = place, str(place).removeprefix("s3://").rstrip("/")

    def put(self, name: str, content: bytes) -> None:
        with self._reaching():
            if isinstance(self._place, Path):
                write_durably(self._place / name, content)
            else:
                with self._files.open_output_stream(f"{self._root}/{name}", compression=None) as file:
                    file.write(content)

    def get(self, name: str) -> bytes:
        with self.opened(name) as file:
            return bytes(file.read())

    @contextmanager
    def opened(self, name: str, mapped: bool = False) -> Iterator[Any]:
        """As an Arrow file, from which parts can be read. A `mapped` one in a folder is read with no copy."""
        from pyarrow import memory_map

        opening = memory_map if mapped and isinstance(self._place, Path) else self._files.open_input_file
        with self._reaching(), opening(f"{self._root}/{name}") as file:
            yield file

    def names(self, folder: str) -> list[str]:
        from pyarrow.fs import FileSelector

        with self._reaching():
            found = self._files.get_file_info(FileSelector(f"{self._root}/{folder}", allow_not_found=True))
        return sorted(info.base_name for info in found if not info.base_name.startswith("."))

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self._reaching():
            self._files.delete_file(f"{self._root}/{name}")

    @cached_property
    def _files(self) -> Any:
        from pyarrow import fs

        if isinstance(self._place, Path):
            return fs.LocalFileSystem()
        endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
        retries = fs.AwsStandardS3RetryStrategy(max_attempts=2)
        return fs.S3FileSystem(
            endpoint_override=endpoint, connect_timeout=3, request_timeout=15, retry_strategy=retries
        )

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except FileNotFoundError:
            raise
        except OSError as error:
            raise Unavailable(f"The store {self._place} cannot be used: {first_line(error)}") from None
