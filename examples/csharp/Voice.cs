// Debug a Piper voice: see the values at a cut, or save its feeds.

using System.Text.Json;
using System.Text.Json.Serialization;
using Microsoft.ML.OnnxRuntime;

public static class Voice
{
    static readonly long[] Ids = { 1, 20, 0, 59, 0, 2 }, Lengths = { Ids.Length };

    static float[] Scales(float lengthScale) => new[] { 0.667f, lengthScale, 0f };

    // Prints the shape and the first values of the first output, which must be float32.
    public static void Show(string modelPath, float lengthScale)
    {
        // With memory patterns on, ONNX Runtime 1.18 can fail a Reshape from the second run on.
        using var options = new SessionOptions { EnableMemoryPattern = false };
        using var session = new InferenceSession(modelPath, options);
        using var runOptions = new RunOptions();
        using var ids = OrtValue.CreateTensorValueFromMemory(Ids, new long[] { 1, Ids.Length });
        using var lengths = OrtValue.CreateTensorValueFromMemory(Lengths, new long[] { 1 });
        using var scales = OrtValue.CreateTensorValueFromMemory(Scales(lengthScale), new long[] { 3 });
        var feeds = new Dictionary<string, OrtValue>
        {
            ["input"] = ids,
            ["input_lengths"] = lengths,
            ["scales"] = scales,
        };
        using var results = session.Run(runOptions, feeds, session.OutputNames);
        long[] shape = results[0].GetTensorTypeAndShape().Shape;
        float[] values = results[0].GetTensorDataAsSpan<float>().ToArray(); // <long> for int64
        Console.WriteLine($"[{string.Join(", ", shape)}]: {string.Join(" ", values.Take(16))}");
    }

    // Writes the same feeds for `audionnx doctor --inputs`. It never replaces a file.
    public static void SaveFeeds(string path, float lengthScale)
    {
        var feeds = new Dictionary<string, object>
        {
            ["input"] = new { dtype = "int64", shape = new[] { 1, Ids.Length }, data = Ids },
            ["input_lengths"] = new { dtype = "int64", shape = new[] { 1 }, data = Lengths },
            ["scales"] = new { dtype = "float32", shape = new[] { 3 }, data = Scales(lengthScale) },
        };
        // Without this, NaN and infinity throw. With it, they are the strings that audionnx reads.
        var json = new JsonSerializerOptions { NumberHandling = JsonNumberHandling.AllowNamedFloatingPointLiterals };
        using var file = new FileStream(path, FileMode.CreateNew);
        JsonSerializer.Serialize(file, feeds, json);
    }
}
