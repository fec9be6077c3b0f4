"""An HTML report as its tags and texts, and a name that must stay text in one."""

from html.parser import HTMLParser

MARKUP = '<img src=x onerror="alert(1)"></td>&amp; $title [red]\''


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.texts = [], []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.texts.append(data)
