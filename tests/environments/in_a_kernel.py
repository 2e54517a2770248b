"""Use the magics in a kernel of this Python. The argument is a model's folder."""

import sys

from jupyter_client.manager import start_new_kernel

manager, client = start_new_kernel()
messages = []


def execute(code):
    reply = client.execute_interactive(code, output_hook=messages.append, timeout=200)["content"]
    assert reply["status"] == "ok", "\n".join(reply["traceback"])


try:
    execute(f"import sys, IPython; assert (sys.executable, IPython.version_info[0]) == ({sys.executable!r}, 7)")
    execute("%load_ext nbtrain")
    for typed, expected in {"run = %finetune x --lor": "--lora", "%finetune sample:rev": "reviews"}.items():
        assert expected in client.complete(typed, reply=True, timeout=30)["content"]["matches"]
    execute(f'steps = 2\nrun = %finetune sample:reviews --model "{sys.argv[1]}" --max-steps {{steps}} --limit 50')
    execute("assert run.metrics['eval_rows'] and len(run.history) == 3")
    shown = [message["content"]["data"] for message in messages if message["msg_type"] == "display_data"]
    assert "application/vnd.jupyter.widget-view+json" in shown[0], shown
finally:
    client.stop_channels()
    manager.shutdown_kernel(now=True)
