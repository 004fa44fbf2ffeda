def defined(**macros):
    return "".join(f"#define {name} {value}\n" for name, value in macros.items())


def tiles(stored, width, exact=0, extras=0):
    sizes = {"BITS": 32 if stored == "float" else 16, "WIDTH": width, "PIECE": 4}
    options = dict.fromkeys(("MASKED", "BIASED", "DROPS"), extras)
    return defined(T="float", V=4, STORED=stored, EXACT=exact, **options, **sizes)


SAMPLES = {
    "attention.cu": [tiles("float", 32, exact=1), tiles("BFloat16", 32, extras=1)],
    "attention_decode.cu": [
        defined(T="float", V=8, STORED="BFloat16", THREADS=512, TEAM=16, AHEAD=8)
    ],
    "attention_lengths.cu": [defined(T="double", V=1, STORED=s) for s in ("long long", "Half")],
    "kv_cache.cu": [defined(T="float", V=1, STORED="Half")],
    "rotary.cu": [defined(T="float", V=1, STORED="BFloat16", ID="long long")],
    "sample.cu": [
        defined(T="float", V=1, STORED="BFloat16"),
        defined(T="double", V=1, STORED="double"),
    ],
}
