from nki import _signatures, _tracer

if not _tracer.IS_08:
    raise ModuleNotFoundError("No module named 'nki.lnc'", name=__name__)

globals().update(_tracer.functions(__name__, _signatures.LNC))
