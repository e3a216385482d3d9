// One block for each row.
extern "C" __global__ void squared_error(
    Matrix<T> predictions, Matrix<float> targets, const float* weights, float* losses, Index cols, float scale,
    int with_gradient) {
    await_previous_kernel();
    const Index row = blockIdx.x;
    const float weight = weights ? weights[row] : 1.0f;
    const float factor = 2.0f * scale * weight / cols;
    float sum = 0.0f;
    for (Index col = threadIdx.x * 8; col < cols; col += blockDim.x * 8) {
        // A row without weight is not read, so it counts as zeros whatever it holds.
        const int count = weight == 0.0f ? 0 : inside(col, cols);
        const auto predicted = load(predictions.at(row, col), count);
        const auto target = load(targets.at(row, col), count);
        float gradient[8];
        EACH(i, 8) {
            const float error = predicted[i] - target[i];
            sum = fmaf(error, error, sum);
            gradient[i] = weight == 0.0f ? 0.0f : factor * error;
        }
        if (with_gradient) store(predictions.at(row, col), gradient, inside(col, cols));
    }
    sum = block_sum(sum);
    if (threadIdx.x == 0) losses[row] = weight * (sum / cols);
}
