"""Reading sandboxes."""

import base64
import functools
import urllib.parse


def test_stdout_and_stderr_are_readable_after_the_task_ends(cluster, framework):
    sandbox = cluster.sandbox(framework.run("echo out$((1 + 1)); echo err$((1 + 2)) >&2"))
    read = functools.partial(cluster.agent.get, "/files/read", offset=0)
    assert "out2\n" in read(path=f"{sandbox}/stdout")["data"]
    assert "err3\n" in read(path=f"{sandbox}/stderr")["data"]
    assert "err3\n" not in read(path=f"{sandbox}/stdout")["data"]


def test_files_endpoints_browse_page_and_download(cluster, framework):
    agent = cluster.agent
    folder = cluster.sandbox(framework.run("mkdir sub; printf 0123456789 > sub/digits")) + "/sub"
    path = f"{folder}/digits"
    (entry,) = agent.get("/files/browse", path=folder)
    assert (entry["path"], entry["size"], entry["mode"][0]) == (path, 10, "-")
    assert agent.get("/files/read", path=path, offset=2, length=3) == {"data": "234", "offset": 2}
    assert agent.get("/files/read", path=path, offset=-1) == {"data": "", "offset": 10}
    download = agent.request("GET", "/files/download?path=" + urllib.parse.quote(path))
    assert download.body == b"0123456789"
    (info,) = agent.ok("LIST_FILES", path=folder)["file_infos"]
    assert (info["path"], info["size"]) == (path, 10)
    answer = agent.ok("READ_FILE", path=path, offset=7)
    assert (answer["size"], base64.b64decode(answer["data"])) == (10, b"789")


def test_files_endpoints_serve_only_what_is_in_a_sandbox(cluster, framework, tmp_path):
    outside = tmp_path / "outside"
    outside.write_text("private")
    sandbox = cluster.sandbox(framework.run("true"))

    def status(path):
        query = urllib.parse.urlencode({"path": path, "offset": 0})
        return cluster.agent.request("GET", f"/files/read?{query}").status

    assert status(f"{sandbox}/stdout") == 200
    assert status(f"{sandbox}/missing") == 404
    assert status(outside) == 404
    assert status(sandbox + "/.." * sandbox.count("/") + str(outside)) in (400, 403, 404)
    assert cluster.agent.request("GET", "/files/read").status == 400
