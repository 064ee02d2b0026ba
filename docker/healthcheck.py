"""The images' health check. It fails unless /health answers 200."""

import os
import sys
from http.client import HTTPConnection

port = os.environ.get("COMPLETIOND_PORT") or os.environ.get("PORT") or "8000"
connection = HTTPConnection("127.0.0.1", int(port), timeout=5)
connection.request("GET", "/health")
sys.exit(connection.getresponse().status != 200)
