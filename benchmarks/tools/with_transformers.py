from tools.language import float_model, generating, windows_of
from tools.worker import Results, serve


def generate(text: str) -> Results:
    return {"float": generating(float_model(), windows_of(text))}


serve(generate)
