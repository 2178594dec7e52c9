"""The web page's files, and the private routes that it reads. Start at `routes`.

Each other module answers for one of the page's screens, from a `PageQuery`. `web/src/types.ts` has
the shapes of the answers.
"""
