"""Chat with an actor."""

from nbtrain.export.snippets.pipeline import pipe

USUAL_SETTINGS = IS_PLAIN = HAS_STOP = STOP_TEXT = ...

SETTINGS = USUAL_SETTINGS


def predict(prompts, **settings):
    replies = [pipe(prompt, **SETTINGS | settings)[0]["generated_text"] for prompt in prompts]
    if IS_PLAIN:
        return replies
    else:
        if HAS_STOP:
            replies = [reply.split(STOP_TEXT)[0] for reply in replies]
        return [reply.strip() for reply in replies]
