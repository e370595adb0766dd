from envdoctor.model.text import Files
from envdoctor.plugin import EditFile, Finding, check, fix, safe, warning


@check("project.checkpoints-tracked")
def checkpoints_tracked(files: Files):
    """Checkpoints are too large for git."""
    if files.exists(".gitignore") and b"*.ckpt" not in files.read(".gitignore"):
        yield warning("git would pick up checkpoints.", remedy="Ignore *.ckpt.")


@fix("project.checkpoints-tracked")
def ignore_checkpoints(finding: Finding, files: Files):
    before = files.read(".gitignore")
    return safe("Ignore checkpoints.", EditFile(".gitignore", before, b"*.ckpt\n" + before))
