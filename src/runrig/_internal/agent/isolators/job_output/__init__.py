"""What a job's task leaves in its sandbox.

Its output, which is its logs and results, stays until the job is removed (`removal`). All else is
scratch, which is collected in time (`scratch`). `contents` tells the two apart. Start at
`isolator`, which acts when the task ends.
"""
