/* The element-wise work of a step, fused so that each number passes through the core once. */

/* out = residual + dropout(values), with no residual if it is null. */
void drop(int threads, float *out, const float *values, const float *residual, int64_t count,
          Noise noise) {
    EACH_THREAD for (int64_t at = 0; at < count; at += LANES) {
        const int size = LEAST(count - at, LANES);
        const Vector kept = load(values + at, size) * gains(noise, at);
        store(out + at, residual ? kept + load(residual + at, size) : kept, size);
    }
}

/* inner = dropout(gelu(inner)), and `slopes`, if given, gets the derivative.
 * GELU's tanh form is x * sigmoid(x * (linear + cubic * x^2)). */
void gelu(int threads, float *inner, float *slopes, int64_t count, Noise noise) {
    const float linear = 1.5957691216f, cubic = 0.044715f * linear;
    EACH_THREAD for (int64_t at = 0; at < count; at += LANES) {
        const int size = LEAST(count - at, LANES);
        const Vector x = load(inner + at, size), square = x * x;
        const Vector power = -larger(all(-87.0f), x * (linear + cubic * square));
        const Vector gate = 1.0f / (1.0f + exponential(power));
        const Vector passed = gate * gains(noise, at), value = x * passed;
        store(inner + at, value, size);
        if (slopes)
            store(slopes + at, passed + value * (1.0f - gate) * (linear + 3.0f * cubic * square),
                  size);
    }
}

/* Multiplies `values` by `factors` if given, and adds up its rows onto `sums`. */
void sum_rows(int threads, float *sums, float *values, const float *factors, int64_t rows,
              int width) {
    const int share = ROUNDED_UP((width + threads - 1) / threads, LANES);
    EACH_THREAD for (int first = 0; first < width; first += share) {
        const int count = LEAST(share, width - first);
        for (int64_t at = first; at < rows * width; at += width) EACH_VECTOR(j, count) {
            Vector line = load(values + at + j, count - j);
            if (factors)
                store(values + at + j, line *= load(factors + at + j, count - j), count - j);
            store(sums + first + j, load(sums + first + j, count - j) + line, count - j);
        }
    }
}

/* Fills `losses`, and replaces the logits by the weighted loss's gradient. */
void cross_entropy(int threads, float *logits, const int64_t *labels, const float *weights,
                   float *losses, int64_t rows, int count) {
    EACH_THREAD for (int64_t row = 0; row < rows; row++) {
        float *line = logits + row * count;
        const float of_label = line[labels[row]];
        const int whole = count / LANES * LANES, rest = count - whole;
        Vector last = CHOOSE(counted_from(0) < rest, load(line + whole, rest), all(-INFINITY));
        Vector top = last;
        EACH_VECTOR(j, whole) top = larger(AT(line + j), top);
        const float largest = largest_of(top);
        Vector total = last = exponential(last - largest);
        EACH_VECTOR(j, whole) total += AT(line + j) = exponential(AT(line + j) - largest);
        const float sum = sum_of(total), share = weights[row] / sum;
        losses[row] = (logf(sum) + (largest - of_label)) * weights[row];
        EACH_VECTOR(j, whole) AT(line + j) *= share;
        store(line + whole, last * share, rest);
        line[labels[row]] -= weights[row];
    }
}

/* states = norm(residual + dropout(values)), over rows of `width`. `standard` gets the rows before
 * their gain and bias, and `shrinks` what each was multiplied by. */
void add_and_norm(int threads, float *states, float *standard, float *shrinks, const float *values,
                  const float *residual, const float *gain, const float *bias, int64_t rows,
                  int width, float epsilon, Noise noise) {
    EACH_THREAD for (int64_t row = 0; row < rows; row++) {
        const int64_t at = row * width;
        Vector line[ROUNDED_UP(width, LANES) / LANES], total = all(0), squares = all(0);
        EACH_VECTOR(j, width)
            total += line[j / LANES] = load(residual + at + j, width - j)
                                       + load(values + at + j, width - j) * gains(noise, at + j);
        const float mean = sum_of(total) / width;
        EACH_VECTOR(j, width) {
            const Vector apart = CHOOSE(counted_from(j) < width, line[j / LANES] - mean, all(0));
            squares += apart * apart;
        }
        const float shrink = shrinks[row] = 1.0f / sqrtf(sum_of(squares) / width + epsilon);
        EACH_VECTOR(j, width) {
            const int size = width - j;
            const Vector unit = (line[j / LANES] - mean) * shrink;
            store(standard + at + j, unit, size);
            store(states + at + j, unit * load(gain + j, size) + load(bias + j, size), size);
        }
    }
}

/* `for_values` is null without dropout. `sums` is (threads, 2, width): the gain's and the bias's.
 */
void add_and_norm_backward(int threads, float *for_residual, float *for_values, float *sums,
                           const float *gradient, const float *standard, const float *shrinks,
                           const float *gain, int64_t rows, int width, Noise noise) {
    EACH_THREAD for (int thread = 0; thread < threads; thread++) {
        float *for_gain = sums + 2 * thread * width, *for_bias = for_gain + width;
        for (int64_t row = rows * thread / threads; row < rows * (thread + 1) / threads; row++) {
            const int64_t at = row * width;
            Vector total = all(0), along = all(0);
            EACH_VECTOR(j, width) {
                const int size = width - j;
                const Vector given = load(gradient + at + j, size),
                             unit = load(standard + at + j, size);
                store(for_gain + j, load(for_gain + j, size) + given * unit, size);
                store(for_bias + j, load(for_bias + j, size) + given, size);
                total += given * load(gain + j, size);
                along += given * load(gain + j, size) * unit;
            }
            const float mean = sum_of(total) / width, slope = sum_of(along) / width;
            EACH_VECTOR(j, width) {
                const int size = width - j;
                const Vector own = load(gradient + at + j, size) * load(gain + j, size) - mean;
                const Vector passed = (own - slope * load(standard + at + j, size)) * shrinks[row];
                store(for_residual + at + j, passed, size);
                if (for_values) store(for_values + at + j, passed * gains(noise, at + j), size);
            }
        }
    }
}

/* Multiplies `count` arrays by `scale`, and further so that their norm is at most `limit`. */
void scale_and_clip(int threads, float **arrays, const int64_t *sizes, int count, float scale,
                    float limit) {
    const int64_t block = 256 * LANES;
    double squares[count], total = 0;
    EACH_THREAD for (int n = 0; n < count; n++) {
        squares[n] = 0;
        for (int64_t at = 0; limit && at < sizes[n]; at += block) {
            const int size = LEAST(block, sizes[n] - at);
            Vector sum = all(0);
            EACH_VECTOR(j, size)
                sum += load(arrays[n] + at + j, size - j) * load(arrays[n] + at + j, size - j);
            squares[n] += sum_of(sum);
        }
    }
    for (int n = 0; n < count; n++) total += squares[n];
    const float room = limit / ((float)sqrt(total) * scale + 1e-6f);
    if (limit) scale *= room >= 1.0f ? 1.0f : room; /* A NaN passes. */
    EACH_THREAD for (int n = 0; n < count; n++)
        for (int64_t at = 0; at < sizes[n]; at += LANES) {
            const int size = LEAST(sizes[n] - at, LANES);
            store(arrays[n] + at, load(arrays[n] + at, size) * scale, size);
        }
}
