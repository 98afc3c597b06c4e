"""The policy.toml in a tool's folder. It goes into the image, which is the one thing that a clinic approves."""

import json
import textwrap
from pathlib import Path

from aggregators.errors import printable
from clients.privacy.policy import NO_POLICY, POLICY_FILE, Policy, PolicyError

_OPENING = (
    "The least privacy that a clinic gets from this tool. A run may ask for more. If it asks for less, the clinic "
    "refuses it, and says which key was breached. A key with # in front asks for nothing. A key that is misspelt "
    "stops the tool. No cryptographer has reviewed the design."
)


def tools_policy() -> Policy:
    """Of the tool in the working directory. A file that was meant as the policy must never be passed over."""
    # Windows hides a second ending such as .txt, and takes Policy.toml for the same name, which the image does not.
    for file in (meant := sorted(one for one in Path().iterdir() if one.name.lower().startswith(POLICY_FILE))):
        if file.name == POLICY_FILE:
            return Policy.of(file)
    if meant:
        raise PolicyError(
            f"{printable(meant[0])} is not read under that name; rename it to {POLICY_FILE}, or remove it"
        )
    return NO_POLICY


def policy_text(policy: Policy) -> str:
    """Every key under a comment. One that asks for nothing is written as an example, with # in front."""

    def comment(text: str) -> str:
        return textwrap.fill(text, 100, initial_indent="# ", subsequent_indent="# ")

    parts = [comment(_OPENING)]
    for key, field in Policy.model_fields.items():
        value = getattr(policy, key)
        line = f"{key} = {json.dumps(value, ensure_ascii=False)}" if value or value is False else None
        parts.append(f"{comment(field.description or '')}\n{line or f'# {key} = {(field.examples or [0])[0]}'}")
    return "\n\n".join(parts) + "\n"
