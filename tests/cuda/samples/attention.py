def tiles(stored, width, exact):
    return (
        f"#define T float\n#define V 4\n#define STORED {stored}\n#define WIDTH {width}\n"
        f"#define EXACT {exact}\n"
    )


SAMPLES = {
    "attention.cu": [tiles("float", 64, 0), tiles("float", 32, 1), tiles("BFloat16", 96, 0)],
    "attention_lengths.cu": [
        f"#define T double\n#define V 1\n#define STORED {stored}\n"
        for stored in ("long long", "Half")
    ],
}
