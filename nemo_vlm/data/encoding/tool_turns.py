"""Checks that a chat template can write a conversation with tools."""

from nemo_vlm.config.errors import UserError, require
from nemo_vlm.config.tools import WITH_TOOLS
from nemo_vlm.data.conversation import Conversation, Image, SampleError, Turn
from nemo_vlm.data.encoding.chat import ChatRenderer
from nemo_vlm.tools.spec import ToolSpec

_FIX = f"Set data.chat_template={WITH_TOOLS}, which adds that to it"


def check_template(chat: ChatRenderer, tools: ToolSpec, image_token: str) -> None:
    """Raises a `UserError` if the template would drop the tools, a result or a result's image."""

    def result_text(*parts: str | Image) -> str:
        try:
            return chat.results_text([("tool", parts)])
        except SampleError:
            return ""

    try:
        prompt = chat.prompt_text(Conversation((Turn("user", ("a",)),), tools=tuple(tools.schemas)))
    except SampleError as cause:
        raise UserError(f"The tools cannot be shown to the model: {cause}. {_FIX}.") from None
    require(
        all(name in prompt for name in tools.names) and "RESULT" in result_text("RESULT"),
        f"The chat template does not write tools, their calls and their results. {_FIX}.",
    )
    if names := ", ".join(tools.may_return_images):
        require(
            result_text(Image(b"", 1, 1)).count(image_token) == 1,
            f"The chat template drops the images in a tool's result, and {names} may return one. "
            f"{_FIX}, or use the model's newest template. For a tool that returns only text, add "
            "-> str to its signature.",
        )
