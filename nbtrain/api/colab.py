"""Colab hands out its secrets through the notebook's page, which only the kernel can ask."""

import os
import sys
from pathlib import Path

_may_ask = True


def share_token() -> None:
    """Put the secret HF_TOKEN where workers look. As in huggingface_hub, a variable or a login comes first."""
    global _may_ask
    if not _may_ask or "google.colab" not in sys.modules or os.environ.keys() & {"HF_TOKEN", "HUGGING_FACE_HUB_TOKEN"}:
        return
    try:
        from google.colab import userdata
        from huggingface_hub import constants

        if not Path(constants.HF_TOKEN_PATH).exists() and (token := userdata.get("HF_TOKEN").strip()):
            os.environ["HF_TOKEN"] = token
    except Exception as error:  # Public models still load.
        # A secret may yet be added. A refusal stands, and with no page open each question costs ten seconds.
        _may_ask = type(error).__name__ == "SecretNotFoundError"
