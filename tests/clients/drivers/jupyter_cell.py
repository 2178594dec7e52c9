"""Run a cell in a new kernel of the Jupyter server at HOST:PORT, and print its result."""

import http.client
import json
import sys

import websocket

address, token, code = sys.argv[1:]
headers = {"Authorization": f"token {token}"}

server = http.client.HTTPConnection(address, timeout=60)
server.request("POST", "/api/kernels", b"{}", headers)
kernel = json.load(server.getresponse())["id"]

channels = websocket.create_connection(
    f"ws://{address}/api/kernels/{kernel}/channels", 60, header=headers
)
header = {"msg_id": "1", "msg_type": "execute_request", "session": "test", "version": "5.3"}
request = {"header": header, "parent_header": {}, "metadata": {}, "channel": "shell"}
channels.send(json.dumps(request | {"content": {"code": code, "silent": False}}))
while (message := json.loads(channels.recv()))["msg_type"] not in ("execute_result", "error"):
    pass
print(message["content"]["data"]["text/plain"])
channels.close()
