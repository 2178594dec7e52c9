"""The patterns of the ids that the queue makes.

Masters and agents check them, as they name files.
"""

import re

JOB_KEY = re.compile(r"[0-9]{1,18}-[0-9a-f]{1,16}")
QUEUE_FRAMEWORK = re.compile(r"jobs-[0-9a-f]{8}")
UPLOAD_ID = re.compile(r"[0-9a-f]{32}")
