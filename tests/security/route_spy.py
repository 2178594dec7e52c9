"""`runrig`, but each route that it adds is noted in the file that ROUTES_FILE names."""

import json
import os
import runpy

from runrig._internal.net.http_server.routes import Router

add = Router.add


def add_and_note(router, path, *arguments, **options):
    add(router, path, *arguments, **options)
    methods = [method.decode() for method in router.routes[path.encode()].methods]
    with open(os.environ["ROUTES_FILE"], "a") as file:
        print(json.dumps([path, methods]), file=file)


if __name__ == "__main__":
    Router.add = add_and_note
    runpy.run_module("runrig", run_name="__main__")
