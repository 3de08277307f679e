"""Keeps ``render_template_as_native_obj`` from reading a text such as ``3.10`` as a Python literal."""

from typing import Any


class KeepsText:
    """For a class that also derives from `BaseOperator`, whose metaclass would give this one an init."""

    def render_template(
        self: Any, content: Any, context: Any, jinja_env: Any = None, seen_oids: set[int] | None = None
    ) -> Any:
        rendered = super().render_template(content, context, jinja_env, seen_oids)  # type: ignore[misc]
        if not isinstance(content, str) or content.endswith(tuple(self.template_ext)):
            return rendered
        env = jinja_env or self.get_template_env()
        marks = (env.variable_start_string, env.block_start_string, env.comment_start_string)
        if not any(mark in content for mark in marks):
            # Jinja drops a text's last line break in every DAG, and stored prompts were made without it.
            return rendered if rendered and rendered == content.removesuffix("\n") else content
        if type(rendered) in (int, float):
            text = "".join(map(str, env.from_string(content).generate(context)))
            return rendered if text.strip() == str(rendered) else text
        return rendered
