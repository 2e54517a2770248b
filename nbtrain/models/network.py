"""Notice that the model hub cannot be reached."""

from functools import cache

HUB_ADVICE = "Check the spelling on huggingface.co and the network, or set HF_TOKEN for a private model."


@cache
def use_the_cache_if_offline() -> None:
    """Otherwise each of a model's files is tried for half a minute before the cached one is used."""
    import huggingface_hub
    from huggingface_hub import constants

    for _ in range(0 if constants.HF_HUB_OFFLINE else 2):
        try:
            huggingface_hub.get_session().head(constants.ENDPOINT, timeout=8)
            return
        except Exception as error:  # The client's types differ between its versions.
            print(f"The model hub cannot be reached ({type(error).__name__}). Cached models still load.", flush=True)
    constants.HF_HUB_OFFLINE = True
