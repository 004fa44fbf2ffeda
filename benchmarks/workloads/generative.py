"""Models that make images or samples."""

from .building import workload


def noisy_images(rng, n):
    images, noise = rng.standard_normal((2, n, 3, 32, 32))
    return images, noise, rng.uniform(size=(n, 1))


@workload(noisy_images, 64, precision="bfloat16")
def unet(nn, new, base=128):
    """A diffusion model's step: predict the noise in an image."""
    xp, frequencies = nn.xp, nn.constant(new.normal(base // 2, scale=10))

    class Block(nn.Module):
        def __init__(self, inputs, width):
            super().__init__()
            self.first = nn.chain(nn.group_norm(inputs), nn.silu, new.conv(inputs, width, 3, 1, 1))
            self.time = nn.chain(nn.silu, new.dense(4 * base, width))
            last = new.conv(width, width, 3, 1, 1, gain=0.2)
            self.second = nn.chain(nn.group_norm(width), nn.silu, last)
            self.skip = None if inputs == width else new.conv(inputs, width, 1, gain=1.0)

        def forward(self, x, t):
            h = self.second(self.first(x) + self.time(t)[:, :, None, None])
            return h + (x if self.skip is None else self.skip(x))

    class UNet(nn.Module):
        def __init__(self):
            super().__init__()
            wide = 2 * base
            self.time = nn.chain(new.dense(base, 4 * base), nn.silu, new.dense(4 * base, 4 * base))
            self.stem = new.conv(3, base, 3, 1, 1)
            self.down = nn.several([Block(base, base), Block(base, wide)])
            self.shrink = nn.several([new.conv(n, n, 3, 2, 1, gain=1.0) for n in (base, wide)])
            self.middle = nn.several([Block(wide, wide), Block(wide, wide)])
            self.up = nn.several([Block(2 * wide, wide), Block(wide + base, base)])
            self.head = nn.chain(nn.group_norm(base), nn.silu, new.conv(base, 3, 3, 1, 1))

        def forward(self, images, noise, time):
            level, angles = time[:, :, None, None], time * frequencies
            x = self.stem(xp.sqrt(1 - level) * images + xp.sqrt(level) * noise)
            t, skips = self.time(xp.concatenate([xp.sin(angles), xp.cos(angles)], 1)), []
            for block, shrink in zip(self.down, self.shrink, strict=True):
                skips.append(block(x, t))
                x = shrink(skips[-1])
            for block in self.middle:
                x = block(x, t)
            for block in self.up:
                x = block(xp.concatenate([nn.upsample(x), skips.pop()], 1), t)
            return ((self.head(x) - noise) ** 2).mean()

    return UNet()


def real_and_fake(rng, n):
    return *rng.standard_normal((2, n, 3, 64, 64)), rng.uniform(size=(n, 1, 1, 1))


@workload(real_and_fake, 64)
def gradient_penalty(nn, new):
    """The critic's step of a Wasserstein GAN."""

    class Critic(nn.Module):
        def __init__(self):
            super().__init__()
            layers = []
            for inputs, outputs in (3, 64), (64, 128), (128, 256), (256, 512):
                layers += [new.conv(inputs, outputs, 4, 2, 1), nn.leaky_relu]
            self.score = nn.chain(*layers, nn.flatten, new.dense(512 * 16, 1))

        def forward(self, real, fake, share):
            slope = nn.gradient(lambda x: self.score(x).sum())(share * real + (1 - share) * fake)
            length = nn.xp.sqrt((slope**2).sum((1, 2, 3)))
            return (
                self.score(fake).mean() - self.score(real).mean() + 10 * ((length - 1) ** 2).mean()
            )

    return Critic()


@workload(lambda rng, n: (rng.standard_normal((n, 64)),), 8192, plain=True, late=True)
def flow(nn, new):
    """The likelihood of a normalising flow of eight affine couplings."""
    xp = nn.xp

    def loss(p, x):
        log_volume = 0
        for i in range(8):
            kept, moved = x[:, :32], x[:, 32:]
            h = xp.tanh(kept @ p[f"w{i}"] + p[f"b{i}"]) @ p[f"v{i}"]
            stretch, shift = xp.tanh(h[:, :32]), h[:, 32:]
            x = xp.concatenate([moved * xp.exp(stretch) + shift, kept], 1)
            log_volume = log_volume + stretch.sum(1)
        return (0.5 * (x**2).sum(1) - log_volume).mean()

    values = {}
    for i in range(8):
        values |= {f"w{i}": new.normal(32, 256, scale=0.1), f"b{i}": new.normal(256, scale=0.1)}
        values[f"v{i}"] = new.normal(256, 64, scale=0.02)
    return nn.program(loss, **values)
