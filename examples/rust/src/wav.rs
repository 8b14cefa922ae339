//! Reads a mono WAV file a block at a time, as floats between -1 and 1.

use std::fs::File;
use std::io::{BufReader, Cursor, ErrorKind, Read, Seek};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use symphonia::core::codecs::audio::AudioDecoder;
use symphonia::core::errors::Error;
use symphonia::core::formats::FormatReader;
use symphonia::core::io::{MediaSourceStream, ReadOnlySource};
use symphonia::default::{codecs::PcmDecoder, formats::WavReader};

/// Float audio may pass 1 a little. Far past it, these are integer samples that nobody scaled.
const LOUDEST_PLAUSIBLE: f32 = 32.0;
const UNKNOWN_LENGTH: u32 = u32::MAX;

pub struct Wav {
    reader: WavReader<'static>,
    decoder: PcmDecoder,
    /// Samples read so far.
    pub length: usize,
}

impl Wav {
    /// Opens a file, and refuses it unless it is mono at `sample_rate`.
    pub fn open(path: &Path, sample_rate: u32) -> Result<Self> {
        let name = path.display();
        ensure!(path.is_file(), "there is no audio file at {name}");
        let convert = format!("Convert it: ffmpeg -i IN -ac 1 -ar {sample_rate} OUT.wav");
        let unreadable = || format!("{name} is not a PCM or float WAV, or is damaged. {convert}");
        let reader = read_header(path).with_context(unreadable)?;
        let format = reader.tracks().first().and_then(|track| {
            let parameters = track.codec_params.as_ref()?;
            parameters.audio()
        });
        let format = format.with_context(unreadable)?;
        let decoder = PcmDecoder::try_new(format, &Default::default()).with_context(unreadable)?;

        let channels = format.channels.as_ref().map_or(0, |found| found.count());
        if channels != 1 {
            bail!("{name} has {channels} channels, but the model needs mono. {convert}");
        }
        let rate = format.sample_rate.unwrap_or(0);
        if rate != sample_rate {
            bail!("{name} is at {rate} Hz, but the model needs {sample_rate} Hz. {convert}");
        }
        Ok(Self {
            reader,
            decoder,
            length: 0,
        })
    }

    /// The next block of samples, or `None` at the end.
    pub fn next_block(&mut self) -> Result<Option<Vec<f32>>> {
        let packet = match self.reader.next_packet() {
            Ok(Some(packet)) if !packet.data.is_empty() => packet,
            Ok(_) => return Ok(None),
            Err(Error::IoError(end)) if end.kind() == ErrorKind::UnexpectedEof => return Ok(None),
            Err(error) => return Err(error).context("cannot read the audio"),
        };
        let mut block: Vec<f32> = Vec::new();
        let decoded = self.decoder.decode(&packet)?;
        decoded.copy_to_vec_interleaved(&mut block);
        for (at, sample) in (self.length..).zip(&block) {
            if !sample.is_finite() {
                bail!("sample {at} is {sample}. Repair or drop such samples.");
            } else if sample.abs() > LOUDEST_PLAUSIBLE {
                bail!("sample {at} is {sample}, not between -1 and 1. Divide int16 by 32768.");
            }
        }
        self.length += block.len();
        Ok(Some(block))
    }

    /// After the last block: whether the header promised more samples than there were.
    pub fn is_truncated(&self) -> bool {
        let promised = self.reader.tracks().first().and_then(|t| t.num_frames);
        promised.is_some_and(|promised| promised > self.length as u64)
    }
}

/// Gives the parser only the format and the audio, so that odd metadata cannot stop it.
fn read_header(path: &Path) -> Result<WavReader<'static>> {
    let mut file = BufReader::new(File::open(path)?);
    let mut head = vec![0; 12];
    file.read_exact(&mut head)?;
    ensure!(head.starts_with(b"RIFF"), "it does not start with RIFF");
    head[4..8].copy_from_slice(&UNKNOWN_LENGTH.to_le_bytes());
    loop {
        let (tag, mut length) = chunk_header(&mut file).context("it ends before its audio")?;
        let padded = u64::from(length) + u64::from(length % 2);
        if &tag == b"fmt " {
            head.extend([tag, length.to_le_bytes()].concat());
            file.by_ref().take(padded).read_to_end(&mut head)?;
        } else if &tag == b"data" {
            // A recorder that is killed never comes back to fill in the length.
            if length == 0 && !is_at_chunk(&mut file, path.metadata()?.len())? {
                length = UNKNOWN_LENGTH;
            }
            head.extend([tag, length.to_le_bytes()].concat());
            break;
        } else {
            file.seek_relative(i64::try_from(padded)?)?;
        }
    }
    let source = ReadOnlySource::new(Cursor::new(head).chain(file));
    let stream = MediaSourceStream::new(Box::new(source), Default::default());
    Ok(WavReader::try_new(stream, Default::default())?)
}

fn chunk_header(file: &mut impl Read) -> Result<([u8; 4], u32)> {
    let (mut tag, mut length) = ([0; 4], [0; 4]);
    file.read_exact(&mut tag)?;
    file.read_exact(&mut length)?;
    Ok((tag, u32::from_le_bytes(length)))
}

/// Whether what comes next is a chunk, such as a list of tags, and not samples.
fn is_at_chunk(file: &mut BufReader<File>, file_size: u64) -> Result<bool> {
    let Some(left) = file_size.checked_sub(file.stream_position()? + 8) else {
        return Ok(false);
    };
    let (tag, length) = chunk_header(file)?;
    file.seek_relative(-8)?;
    Ok(tag.iter().all(|letter| matches!(letter, b' '..=b'z')) && u64::from(length) <= left)
}
