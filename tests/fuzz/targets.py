"""The project's parsers, as functions of bytes that may refuse but must not fail otherwise."""

import asyncio
import contextlib
import io
import json
import socket

import msgspec

from runrig._internal.agent.config import AgentConfig
from runrig._internal.agent.isolators.images import reference
from runrig._internal.agent.isolators.interface import LaunchError
from runrig._internal.auth import login as login
from runrig._internal.base.errors import Refusal
from runrig._internal.flags.fields import flags_of
from runrig._internal.jobs.api import Submission
from runrig._internal.master.config import MasterConfig
from runrig._internal.master.core.work import launch_validation
from runrig._internal.net import address
from runrig._internal.net.errors import ClientError
from runrig._internal.net.http_client.blocking import HttpConnection
from runrig._internal.net.http_server.guard import Access, Guard
from runrig._internal.net.http_server.messages import HttpResponse
from runrig._internal.net.http_server.routes import Router
from runrig._internal.net.http_server.server import HttpServer
from runrig._internal.queue.core.spec import building, sweeps
from runrig._internal.resources import ResourceError, from_wire
from runrig._internal.resources.conversions import conversion_of
from runrig._internal.server.api.calls import answer_type
from runrig._internal.simulation.traces import TraceError, swf, table
from runrig.wire import codec, recordio, scheduler
from tests.support.builders import ident, launch, ports, reserved, scalar, tagged, task_info, volume

FLAGS = {
    name: flag.parser
    for name, flag in (flags_of(AgentConfig) | flags_of(MasterConfig)).items()
    if not flag.parser.secret_file and flag.parser.placeholder not in ("PATH", "FILE")
}


def _text(data):
    return data.decode(errors="surrogateescape")


def flag(data):
    """NAME=VALUE"""
    name, _, value = _text(data).partition("=")
    if name not in FLAGS or value.startswith(("/", "file:")) or value.endswith(".json"):
        return  # That would read a file.
    try:
        parsed = FLAGS[name].parse(value)
    except ValueError:
        return
    if parsed is not None:
        FLAGS[name].show(parsed).encode()


def credentials(data):
    try:
        parsed = login.parse_credentials(data.decode())
    except ValueError:
        return
    for credential in parsed:
        assert login.parse_credential(credential.as_json()).token == credential.token


def masters(data):
    with contextlib.suppress(ValueError):
        address.parse_masters(_text(data))


def image_name(data):
    with contextlib.suppress(LaunchError):
        reference.parse(_text(data), "https://registry")


def records(data):
    def read(pieces):
        reader = recordio.Reader()
        with contextlib.suppress(codec.WireError):
            return [record for piece in pieces for record in reader.feed(piece)]

    assert read([data]) == read([data[: len(data) // 2], data[len(data) // 2 :]])


def _call(data, media_type):
    try:
        call = codec.decode(scheduler.Call, data, media_type)
    except codec.WireError:
        return
    codec.encode(call, codec.JSON), codec.encode(call, codec.PROTOBUF)
    for operation in call.accept.operations if call.accept else ():
        with contextlib.suppress(Refusal, ResourceError):
            for task in operation.launch.task_infos if operation.launch else ():
                launch_validation.check_task(task, "dev")
            conversion_of(operation, from_wire(()))


def json_call(data):
    _call(data, codec.JSON)


def protobuf_call(data):
    _call(data, codec.PROTOBUF)


class _Wire(asyncio.Transport):
    closed, written = False, b""

    def write(self, data):
        self.written += data

    def is_closing(self):
        return self.closed

    def close(self):
        self.closed = True

    def pause_reading(self):
        pass

    abort, write_eof, resume_reading = close, close, pause_reading


def _handler(request):
    return HttpResponse(200, repr((request.query, request.form)).encode(), answer_type(request))


_LOOP = asyncio.new_event_loop()
_GUARD = Guard(
    demanded=[Access.WRITE], local_token=login.Credential("a", "b"), executor_key=bytes(32)
)
_ROUTER = Router("master", _GUARD)
_ROUTER.add("/state", _handler, access=Access.READ)
_ROUTER.add("/api/v1", _handler, access=Access.WRITE)


def http_request(data):
    async def serve():
        server, wire = HttpServer(_GUARD), _Wire()
        server.handler, connection = _ROUTER, server.new_connection()
        connection.connection_made(wire)
        for piece in data.split(b"|"):  # Where the network cuts it.
            if piece and not wire.closed:
                connection.data_received(piece)
        connection.connection_lost(None)
        server.limiter.close()
        for fault in (b"failed to answer", b"callback error"):
            assert fault not in wire.written or fault in data

    _LOOP.run_until_complete(serve())


def http_answer(data):
    ours, theirs = socket.socketpair()
    with theirs:
        theirs.sendall(data)
    connection = HttpConnection(ours, address.Address("server", 1), {})
    with contextlib.closing(connection), contextlib.suppress(ClientError):
        connection.read_head()
        list(connection.read_body())


def job(data):
    try:
        submission = msgspec.json.decode(data, type=Submission)
    except (ValueError, RecursionError):
        return
    for spec in submission.jobs:
        with contextlib.suppress(Refusal):
            plan, indexes = building.new_spec(spec, submission, "user", 0.0)
            sweeps.arguments_for(plan, next(iter(indexes)))


def swf_trace(data):
    with contextlib.suppress(TraceError):
        swf.read_swf(io.StringIO(_text(data), None), "KB")


def csv_trace(data):
    with contextlib.suppress(TraceError):
        table.read_csv(io.StringIO(_text(data), None), with_memory=True)


def _accept():
    disk = reserved(scalar("disk", 8))
    check = {"type": "HTTP", "http": {"port": 80, "path": "/"}, "interval_seconds": 1.5}
    task = task_info("a", task_id="t", extra=[ports(1, 9)], health_check=check)
    operations = [
        launch(task),
        tagged("RESERVE", resources=[disk]),
        tagged("CREATE", volumes=[volume(disk)]),
    ]
    operations.append(tagged("SHRINK_VOLUME", volume=volume(disk), subtract={"value": 1}))
    return json.dumps(tagged("ACCEPT", offer_ids=[ident("o")], operations=operations)).encode()


_FLAG_VALUES = [
    "resources=cpus(a/b):1.5;ports:[1-9,20-30];zones:{a,b};mem:64",
    'resources=[{"name":"cpus","type":"SCALAR","scalar":{"value":1},"role":"a"}]',
    "attributes=rack:r1;level:3;span:[1-2]",
    "weights=a=2,b/c=0.5",
    "min_allocatable_resources=cpus:0.1;mem:32|disk:1",
    "offer_timeout=1.5mins",
    "fetcher_cache_size=2GB",
    "agent_removal_rate_limit=1/10mins",
    "recovery_agent_removal_limit=50%",
    'acls={"permissive":false,"run_tasks":[{"principals":{"values":["a"]},"users":{"type":"ANY"}}]}',
    'firewall_rules={"disabled_endpoints":{"paths":["/a"]}}',
    "isolation=cgroups/cpu,filesystem/linux",
    'allowed_devices={"allowed_devices":[{"device":{"path":"/a"},"access":{"read":true}}]}',
    'default_container_dns={"mesos":[{"network_mode":"CNI","dns":{"nameservers":["::1"]}}]}',
    'docker_config={"auths":{"a":{"auth":"YTpi"}}}',
    'bounding_capabilities={"capabilities":["NET_RAW"]}',
    'image_gc_config={"image_disk_headroom":0.1,"image_disk_watch_interval":{"nanoseconds":1}}',
    'executor_environment_variables={"A":"b"}',
    'domain={"fault_domain":{"region":{"name":"a"},"zone":{"name":"b"}}}',
]
_JOBS = [
    {"command": "echo {lr} '{index}'", "grid": {"lr": [0.1, "a"]}, "mem": "1.5G", "time": "1h30m"},
    {"command": ["a", "{item}"], "array": "1-9,12", "cpus": 0.5, "notice": "USR1", "on": {"a": 1}},
    {"command": ["a"], "service": True, "port": ["web"], "check": "/x", "mount": ["/a:/b:ro"]},
]
SEEDS = {
    flag: [text.encode() for text in (*_FLAG_VALUES, *(f"{name}=1" for name in FLAGS))],
    credentials: [b"a b\n# c\n", b'{"credentials":[{"principal":"a","secret":"b","ca":"c"}]}'],
    masters: [b"https://a.b:1/,[::1]:2,master@c", b"zk://a:b@c:1,d/e/f"],
    image_name: [b"docker://localhost:1/a/b-c:1.2", b"a@sha256:" + b"0" * 64],
    records: [b"2\nab0\n1\nc"],
    json_call: [_accept()],
    protobuf_call: [codec.encode(codec.decode(scheduler.Call, _accept()), codec.PROTOBUF)],
    http_request: [
        b"GET /master/state?a=%41 HTTP/1.1\r\nHost: [::1]:1\r\nOrigin: http://[::1]:1\r\n|\r\n",
        b"POST /api/v1 HTTP/1.1\r\nAuthorization: Basic YTpi\r\nAccept: */*;q=0.5\r\n"
        b"Connection: upgrade\r\nUpgrade: h2c\r\nContent-Length: 3\r\n\r\na|=b",
        b"POST /api/v1 HTTP/1.1\r\n"
        b"Authorization: Bearer eyJhbGciOiJIUzI1NiJ9.eyJzdWIiOiJhIn0.AA\r\n"
        b"Content-Type: application/recordio\r\n"
        b"Transfer-Encoding: chunked\r\n\r\n1\r\na\r\n|0\r\n\r\n",
    ],
    http_answer: [
        b"HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\na",
        b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n1\r\na\r\n0\r\n\r\n",
    ],
    job: [json.dumps({"jobs": [spec], "directory": "/"}).encode() for spec in _JOBS],
    swf_trace: [b"; MaxProcs: 4\n1 0 5 60 2 -1 -1 2 90 1024 1 3 4 -1 1 -1 -1 -1\n"],
    csv_trace: [b'submit_time,run_time,cpus,user,role,mem\n0,60,1.5,"a b",x/y,1G\n'],
}
