"""The small shared pieces of `base`, and the HTTP client's parser."""

import asyncio
import os

import pytest

from runrig._internal.base import mounts
from runrig._internal.base.backoff import Backoff, backoff_delay
from runrig._internal.base.errors import ErrorCode
from runrig._internal.base.framing import frame, take_frame
from runrig._internal.base.group_commit import GroupCommit
from runrig._internal.base.text_files import read_kernel_text, read_user_text
from runrig._internal.net.http_client.asynchronous import AsyncResponse, TransferError
from runrig._internal.net.http_client.protocol import NotHttp, ResponseParser
from runrig._internal.net.http_server.messages import http_status


def test_every_error_code_has_a_status_of_its_own():
    assert len({http_status(code) for code in ErrorCode}) == len(ErrorCode)


def test_a_backoff_doubles_up_to_its_ceiling_and_starts_over():
    backoff = Backoff(1, 5)
    assert [backoff.next_delay() for _ in range(5)] == [1, 2, 4, 5, 5]
    backoff.reset()
    assert backoff.delay == 1
    assert backoff_delay(10**6, 1, 5) == 5


def test_frames_may_arrive_a_byte_at_a_time():
    payloads, received, taken = [b"", b"a", b"b" * 300], bytearray(), []
    for byte in b"".join(map(frame, payloads)):
        received.append(byte)
        if (payload := take_frame(received)) is not None:
            taken.append(payload)
    assert (taken, received) == (payloads, b"")


def test_a_failed_commit_joins_the_next_and_fails_all_who_wait_for_an_attempt():
    groups = GroupCommit()
    groups.next.changes |= {"a": 1, "b": 1}
    groups.next.on_attempt.append("first")
    groups.next.on_durable["key"] = "action"
    groups.begin()
    groups.next.changes["b"] = 2
    groups.next.on_attempt.append("second")
    told = groups.finish(retry=True)
    assert (told.on_attempt, told.on_durable) == (["first", "second"], {})
    assert groups.begin().changes == {"a": 1, "b": 2}
    told = groups.finish()
    assert (told.on_attempt, told.on_durable, groups.latest()) == ([], {"key": "action"}, None)


def test_a_users_text_is_normalised_and_the_kernels_is_not(tmp_path):
    path = tmp_path / "text"
    path.write_bytes(b"\xef\xbb\xbfa\r\nb")
    assert read_user_text(path) == "a\nb"
    path.write_bytes(b"a\r\n\xff")
    assert os.fsencode(read_kernel_text(path)) == b"a\r\n\xff"
    with pytest.raises(UnicodeDecodeError):
        read_user_text(path)


def test_a_mount_point_may_hold_a_space(tmp_path, monkeypatch):
    table = tmp_path / "mountinfo"
    table.write_text(r"7 1 8:2 /a /my\040disk\134 rw shared:3 - cgroup none rw,cpu" + "\n")
    monkeypatch.setattr(mounts, "_TABLE", str(table))
    (mount,) = mounts.read_mounts()
    assert (mount.id, mount.device, mount.root) == (7, os.makedev(8, 2), "/a")
    assert (mount.point, mount.propagation) == ("/my disk\\", ["shared:3"])
    assert (mount.type, mount.options) == ("cgroup", ["rw", "cpu"])


def test_what_follows_a_whole_response_only_spoils_the_connection():
    response = ResponseParser()
    response.feed(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhiHTTP/1.1 500 No\r\n\r\n")
    assert (response.status, response.take_pieces()) == (200, [b"hi"])
    assert response.is_complete and not response.keep_alive


def test_what_follows_an_upgrade_is_kept():
    response = ResponseParser()
    response.feed(b"HTTP/1.1 101 Yes\r\nConnection: upgrade\r\nUpgrade: link\r\n\r\n\0frame")
    assert (response.status, response.after_upgrade) == (101, b"\0frame")


def test_interim_responses_are_bounded():
    with pytest.raises(NotHttp):
        ResponseParser().feed(b"HTTP/1.1 103 Hint\r\n\r\n" * 20_000)


@pytest.mark.parametrize(
    "answer", [b"HTTP/1.1 200 OK\n", b"HTTP/1.1 200\n\n", b"HTTP/1.0 200 OK\nall is well\n"]
)
def test_a_check_may_be_answered_by_a_line_of_shell(answer):
    response = ResponseParser(lenient=True)
    response.feed(answer)
    assert (response.accept_partial_head(), response.status) == (True, 200)


async def _status_of_check(answer):
    reader = asyncio.StreamReader()
    reader.feed_data(answer)
    reader.feed_eof()
    response = AsyncResponse(reader, None, lenient=True)
    await response.read_head()
    return response.status


@pytest.mark.parametrize(
    "answer",
    [b"HTTP/2 204\n\n", b"HTTP/1.1  204 OK\n", b"HTTP/1.1 204", b"HTTP/1 100\n\nHTTP/1.1 204\n"],
)
def test_a_checks_status_line_may_be_loose(answer):
    assert asyncio.run(_status_of_check(answer)) == 204


@pytest.mark.parametrize("answer", [b"", b"ok\n", b"HTTP/1.1 2000\n\n", b"RTSP/1.0 200 OK\n\n"])
def test_a_check_needs_a_status_line(answer):
    with pytest.raises(TransferError, match="not HTTP"):
        asyncio.run(_status_of_check(answer))
