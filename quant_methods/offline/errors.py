"""Quotes another library's error within one of snug's messages."""


def one_line(error: Exception, max_length: int = 300) -> str:
    return " ".join(str(error).split())[:max_length]
