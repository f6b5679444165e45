"""The image's health check. It follows the server's variables, and imports little, since it runs every few seconds."""

import os
import ssl
import sys
from http.client import HTTPConnection, HTTPSConnection

port = int(os.environ.get("OPSERVE_PORT") or 8000)
if os.environ.get("OPSERVE_TLS_CERT"):  # issued for a public name, not for loopback
    connection: HTTPConnection = HTTPSConnection("127.0.0.1", port, context=ssl._create_unverified_context())
else:
    connection = HTTPConnection("127.0.0.1", port)
connection.request("GET", "/health/ready")
sys.exit(connection.getresponse().status != 200)
