"""Makes git repositories for the tests."""

import subprocess


def git(folder, *arguments):
    identity = "-c", "user.name=test", "-c", "user.email=test@example.org", "-c", "protocol.file.allow=always"
    return subprocess.run(["git", *identity, *arguments], cwd=folder, check=True, capture_output=True, text=True).stdout


def commit(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    git(folder, "init", "-b", "main")
    git(folder, "add", *files)
    git(folder, "commit", "-m", "A change")
    return git(folder, "rev-parse", "HEAD").strip()
