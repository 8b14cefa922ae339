using System.Runtime.InteropServices;
using Microsoft.ML.OnnxRuntime;

const string Usage = """
    Usage: dotnet run -- vad SILERO.onnx AUDIO.f32      a speech probability for each chunk
           dotnet run -- show VOICE.onnx LENGTH_SCALE   the first output of a Piper voice
           dotnet run -- feeds OUT.json LENGTH_SCALE    save that voice's feeds
    """;

try
{
    switch (args)
    {
        case ["feeds", var path, var scale]:
            Voice.SaveFeeds(path, float.Parse(scale));
            return 0;
        case ["show", var model, var scale]:
            OrtEnv.Instance().DisableTelemetryEvents();
            Voice.Show(model, float.Parse(scale));
            return 0;
        case ["vad", var model, var audio]:
            OrtEnv.Instance().DisableTelemetryEvents();
            PrintProbabilities(model, audio);
            return 0;
        default:
            Console.Error.WriteLine(Usage);
            return 2;
    }
}
catch (Exception error) when (error is OnnxRuntimeException or IOException or FormatException)
{
    Console.Error.WriteLine(error.Message);
    return 1;
}

static void PrintProbabilities(string model, string audio)
{
    byte[] bytes = File.ReadAllBytes(audio);
    float[] samples = MemoryMarshal.Cast<byte, float>(bytes).ToArray();
    if (bytes.Length % 4 != 0 || !samples.All(sample => Math.Abs(sample) <= 32))
        throw new FormatException($"{audio} is not raw float32 audio. Convert it: ffmpeg -i IN -ac 1 -ar 16000 -f f32le OUT.f32");
    using var vad = new Vad(model);
    foreach (float probability in vad.Push(samples).Concat(vad.Finish()))
        Console.WriteLine(probability);
}
