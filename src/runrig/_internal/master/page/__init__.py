"""The web page's files, and the private routes that it reads. Start at `routes`.

`static` serves the files, and `query` and `cache` are helpers. Each other module answers for a part
of the page, from a `PageQuery`. `web/src/types.ts` has the shapes of the answers.
"""
