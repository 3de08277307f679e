"""Which files of a folder each format takes, by their names."""

from airflow_provider_rayllm.io.storage.paths import name_of

PLAIN = {"txt", "text"}
HTML = {"html", "htm", "xhtml"}
WORD = {"docx", "docm", "dotx"}
# Taken only to be error rows, since whoever asks for Word files means these too.
OLD_WORD = {"doc", "rtf", "odt"}
TAKEN = {
    "documents": {"md", "markdown", "mdx", "rst", "pdf", *PLAIN, *HTML, *WORD, *OLD_WORD},
    "pages": {"pdf", "tif", "tiff"},
}
_MEDIA = {"jpg", "jpeg", "png", "webp", "gif", "bmp", "avif", "wav", "mp3", "m4a", "flac", "ogg", "opus"}
MAY_BE_DOCUMENTS = 'If each file is a document, set input_options={"format": "documents"}.'
_OF_TOOLS = {"_SUCCESS", "_temporary", "__MACOSX", "Thumbs.db", "desktop.ini"}


def extension_of(path: str) -> str:
    _, dot, extension = name_of(path).lower().rpartition(".")
    return extension if dot else ""


def format_for(path: str) -> str | None:
    """The one to suggest."""
    formats = (*TAKEN.items(), ("files", _MEDIA))
    return next((name for name, extensions in formats if extension_of(path) in extensions), None)


def is_hidden(name: str) -> bool:
    """Unlike among data files, a name such as ``_index.md`` or ``_DSC0001.jpg`` is not."""
    return name.startswith((".", "~$", "_rayllm")) or name.endswith("$folder$") or name in _OF_TOOLS
