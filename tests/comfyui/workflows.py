"""Workflows in the form that the server takes."""

INT8 = "model-int8-convrot.safetensors"
SAMPLING = {
    "seed": 7,
    "temperature": 0.9,
    "top_k": 5,
    "top_p": 1.0,
    "repetition_penalty": 1.0,
    "max_chars": 600,
}


def node(kind, **inputs):
    return {"class_type": kind, "inputs": inputs}


def speaking(weights=f"tiny/{INT8}", download=False, **changes):
    options = {
        "text": "Hello there.",
        "instruction": "A calm voice.",
        "cfg_scale": 0,
        "max_frames": 6,
    }
    return {
        "load": node("Int8BreezeLoader", weights=weights, precision="stored", download=download),
        "speak": node("Int8BreezeSpeak", model=["load", 0], **options | SAMPLING | changes),
        "save": node("SaveAudio", audio=["speak", 0], filename_prefix="speech"),
    }


def failure(server, workflow):
    return server.result(server.submit(workflow))["status"]["messages"][-1][1]["exception_message"]


def working_nodes(saved):
    """Notes belong to the editor alone."""
    return [item for item in saved["nodes"] if item["type"] != "MarkdownNote"]


def as_prompt(saved):
    """A workflow as the editor saves it."""
    sources = {link[0]: [str(link[1]), link[2]] for link in saved["links"]}
    prompt = {}
    for item in working_nodes(saved):
        inputs = item.get("widgets_values_named", {}) | {
            field["name"]: sources[field["link"]] for field in item["inputs"] if field.get("link")
        }
        prompt[str(item["id"])] = node(item["type"], **inputs)
    return prompt
