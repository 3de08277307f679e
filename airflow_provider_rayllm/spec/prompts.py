"""How a row becomes a prompt."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Discriminator, Field, PositiveInt, Tag, model_validator

from airflow_provider_rayllm.spec.base import Answers, Settings, Steers
from airflow_provider_rayllm.spec.template import Template


class RawPromptConfig(Settings):
    """Send the text as it is, with no chat template."""

    positional: ClassVar[tuple[str, ...]] = ("template",)

    type: Answers[Literal["raw"]] = "raw"
    """Selects this kind of prompt in a mapping."""
    template: Answers[str] = "{input}"
    """The text of the prompt, with ``{input}`` and other columns as placeholders."""


class _ChatSettings(Settings):
    system_prompt: Answers[str | None] = None
    """The system message, unless a row's conversation starts with its own."""
    template: Answers[str] = "{input}"
    """The user's message, with ``{input}`` and other columns as placeholders."""
    chat_template: Answers[str | None] = None
    """Jinja text that replaces the model's own chat template. A file's path is refused."""
    chat_template_kwargs: Answers[dict[str, Any]] = Field(default_factory=dict)
    """Arguments for the chat template, such as ``enable_thinking`` or ``continue_final_message``."""


class ChatConfig(_ChatSettings):
    """Apply the model's chat template. An input that is a list of messages is a conversation."""

    positional: ClassVar[tuple[str, ...]] = ("system_prompt", "template")

    type: Answers[Literal["chat"]] = "chat"
    """Selects this kind of prompt in a mapping. It can be left out."""


class SharedPrefixConfig(_ChatSettings):
    """Put one long text before every prompt. The engine computes it once."""

    positional: ClassVar[tuple[str, ...]] = ("prefix", "template")

    type: Answers[Literal["shared_prefix"]] = "shared_prefix"
    """Selects this kind of prompt in a mapping. ``prefix`` implies it."""
    prefix: Answers[str] = Field(min_length=1)
    """The text that stands before the template in the user's message."""


class MultimodalConfig(_ChatSettings):
    """Send a row's images with the text, at the place of ``{image}``."""

    positional: ClassVar[tuple[str, ...]] = ("template", "image_size")

    type: Answers[Literal["multimodal"]] = "multimodal"
    """Selects this kind of prompt in a mapping. ``{image}`` in the template implies it."""
    template: Answers[str] = "{image}"
    """The user's message. It must hold ``{image}``."""
    image_size: Answers[tuple[PositiveInt, PositiveInt] | None] = None
    """Shrink each image to fit this width and height, keeping its shape."""
    image_column: Answers[str | None] = None
    """The column with the images, if that is not ``input_column``."""
    allowed_folders: Steers[list[str] | None] = None
    """The folders, on a disk or in a bucket, from which rows may take images. By default, the folders of the
    input, and none for ``transform``."""
    allowed_private_hosts: Steers[list[str]] = Field(default_factory=list)
    """Host names and networks, such as ``10.0.0.0/8``, that rows may reach although they are private."""
    max_images_per_row: Steers[PositiveInt] = 8
    """A row with more images is an error row."""
    max_image_bytes: Steers[PositiveInt] = 32 * 2**20
    """The largest file, checked while it is downloaded. The default is 32 MiB."""
    max_image_pixels: Steers[PositiveInt] = 64_000_000
    """The largest image, checked before it is decoded."""

    @model_validator(mode="after")
    def _require_the_image(self) -> Self:
        if "image" not in Template(self.template).names:
            raise ValueError("the template has no {image}, so the model would see no image. Add {image}.")
        return self


class AudioConfig(Settings):
    """Where the rows of ``transcribe`` may take their recordings from."""

    allowed_folders: Steers[list[str] | None] = None
    """The folders, on a disk or in a bucket. By default, those of the input, and none for ``transform``."""
    allowed_private_hosts: Steers[list[str]] = Field(default_factory=list)
    """Host names and networks that rows may reach although they are private."""
    max_audio_bytes: Steers[PositiveInt] = 4 * 2**30
    """The largest file. The default is 4 GiB."""


MediaConfig = MultimodalConfig | AudioConfig


def _prompt_type(value: Any) -> str | None:
    if not isinstance(value, dict):
        return getattr(value, "type", None)
    if "type" in value:
        return str(value["type"])
    if "prefix" in value:
        return "shared_prefix"
    names_images = any("image" in key for key in value) or "{image}" in str(value.get("template"))
    return "multimodal" if names_images else "chat"


PromptConfig = Annotated[
    Annotated[ChatConfig, Tag("chat")]
    | Annotated[RawPromptConfig, Tag("raw")]
    | Annotated[SharedPrefixConfig, Tag("shared_prefix")]
    | Annotated[MultimodalConfig, Tag("multimodal")],
    Discriminator(
        _prompt_type,
        custom_error_type="prompt_type",
        custom_error_message="expected a prompt config, or a mapping whose type is chat, raw, "
        "shared_prefix or multimodal",
    ),
]
