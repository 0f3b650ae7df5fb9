"""`slowed.py`, with every byte that it stores sent up one line: `narrowed.py BYTES_A_SECOND SECONDS train ...`."""

import runpy
import sys
import threading
import time
from pathlib import Path

from skerry.storage.bucket import Bucket

rate = float(sys.argv.pop(1))
line = threading.Lock()
put = Bucket._put


def narrowed(bucket, key, body, mode):
    with line:
        time.sleep(len(body) / rate)
    return put(bucket, key, body, mode)


Bucket._put = narrowed
runpy.run_path(str(Path(__file__).with_name("slowed.py")))
