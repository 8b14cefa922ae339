// Silero 5 or 6 on live audio: mono, 16 kHz, and between -1 and 1.

using Microsoft.ML.OnnxRuntime;

public sealed class Vad : IDisposable // make one for each recording
{
    const int Context = 64, Chunk = 512;
    static readonly string[] Outputs = { "output", "stateN" };
    readonly InferenceSession session;
    readonly RunOptions runOptions = new();
    readonly float[] window = new float[Context + Chunk], state = new float[2 * 128];
    int filled = Context; // the first context is zeros

    public Vad(string modelPath) => session = new InferenceSession(modelPath);

    // Takes audio of any length. Returns a probability for each chunk that it completes.
    public List<float> Push(ReadOnlySpan<float> samples)
    {
        var probabilities = new List<float>();
        foreach (float sample in samples)
        {
            window[filled++] = sample;
            if (filled == window.Length) probabilities.Add(Step());
        }
        return probabilities;
    }

    // Pads the last chunk with zeros, if one was started.
    public List<float> Finish() => Push(new float[(window.Length - filled) % Chunk]);

    float Step()
    {
        using var audio = OrtValue.CreateTensorValueFromMemory(window, new long[] { 1, window.Length });
        using var memory = OrtValue.CreateTensorValueFromMemory(state, new long[] { 2, 1, 128 });
        using var rate = OrtValue.CreateTensorValueFromMemory(new long[] { 16000 }, Array.Empty<long>());
        var feeds = new Dictionary<string, OrtValue> { ["input"] = audio, ["state"] = memory, ["sr"] = rate };
        using var results = session.Run(runOptions, feeds, Outputs);

        results[1].GetTensorDataAsSpan<float>().CopyTo(state); // the span dies with `results`
        Array.Copy(window, Chunk, window, 0, Context); // this chunk's end is the next one's context
        filled = Context;
        return results[0].GetTensorDataAsSpan<float>()[0];
    }

    public void Dispose()
    {
        session.Dispose();
        runOptions.Dispose();
    }
}
