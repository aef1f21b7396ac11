"""What the tests of interrupted saves share."""

import os
import shutil


def states_during(save, folder, monkeypatch):
    """Copies of the folder as a kill would leave it, before each rename and each removal."""
    copies = []

    def after_copy(change):
        def changed(*args, **kwargs):
            copies.append(shutil.copytree(folder, f"{folder}-{len(copies)}"))
            return change(*args, **kwargs)

        return changed

    with monkeypatch.context() as patch:
        patch.setattr(os, "replace", after_copy(os.replace))
        patch.setattr(os, "unlink", after_copy(os.unlink))
        save(folder)
    return list(map(type(folder), copies))
