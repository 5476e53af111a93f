"""A copy of all that a home holds, taken while the collector runs."""

import sqlite3
import tarfile
from contextlib import closing
from pathlib import Path

from tailstop.home import home
from tailstop.ledger.client import FILE_NAME as LEDGER_FILE
from tailstop_collector.collector import Collector
from tailstop_collector.store.base import FOLDER


def write_backup(collector: Collector, path: Path) -> None:
    """Each part is copied after those that refer to it, so the copies agree although writing goes on."""
    folder = path.parent / "home"
    (folder / FOLDER).mkdir(mode=0o700, parents=True)
    collector.store.copy_to(folder / FOLDER)
    if (home() / LEDGER_FILE).exists():
        with closing(sqlite3.connect(home() / LEDGER_FILE)) as ledger:
            ledger.execute("VACUUM INTO ?", [str(folder / LEDGER_FILE)])
    if config := collector.config_file.read()[0]:
        (folder / "tailstop.yaml").write_text(config, encoding="utf-8")
    with tarfile.open(path, "w") as archive:
        for part in sorted(folder.iterdir()):
            archive.add(part, part.name)
