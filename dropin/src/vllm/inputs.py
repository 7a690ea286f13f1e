from isoserve import TextPrompt, TokensPrompt

__all__ = ["TextPrompt", "TokensPrompt"]
