"""Code blocks of the documentation, for tests to execute."""

import re

from tests.servers import ROOT


def extract_code_blocks(page_path, language, server):
    """Return the page's `language` blocks, with the default server address replaced by `server.address`."""
    blocks = re.findall(rf"```{language}\n(.*?)```", (ROOT / page_path).read_text(), re.DOTALL)
    return [block.replace("127.0.0.1:50051", server.address) for block in blocks]
