package rds

import (
	"encoding/binary"
	"encoding/json"
	"strconv"
)

// The frames of plain mode.
const (
	version      = 1
	kindJSON     = 1
	kindDatagram = 2
	lengthSize   = 4
	// headSize covers the length of all that follows it, the version and the kind.
	headSize = lengthSize + 2
	// messageHead is the size of a message's frame before its payload.
	messageHead = headSize + addrSize
)

// A request is an "op" and its fields.
type request map[string]any

// A reply has the fields of every kind of reply.
type reply struct {
	Reply      string
	Frame      uint64
	Code       string
	Message    string
	Address    string
	Port       *uint16
	To         Addr
	Cause      Cause
	Change     Change
	Window     int
	MaxMessage int `json:"max_message"`
}

func appendHead(frames []byte, kind byte, bodySize int) []byte {
	return append(binary.LittleEndian.AppendUint32(frames, uint32(bodySize+2)), version, kind)
}

func appendMessage(frames []byte, to Addr, payload []byte) []byte {
	frames = appendHead(frames, kindDatagram, addrSize+len(payload))
	return append(appendAddr(frames, to), payload...)
}

func appendRequest(frames []byte, r request) []byte {
	// Requests hold only text, numbers and booleans, so this cannot fail.
	body, _ := json.Marshal(r)
	return append(appendHead(frames, kindJSON, len(body)), body...)
}

// readReport is the frame that says how many items have been read. It is frequent enough to be
// worth writing out by hand.
func readReport(items uint64) []byte {
	body := `{"op":"read","items":` + strconv.FormatUint(items, 10) + `}`
	return append(appendHead(nil, kindJSON, len(body)), body...)
}

// frameSize is the whole size of the frame with this head.
func frameSize(head []byte) int {
	return lengthSize + int(binary.LittleEndian.Uint32(head))
}

// splitFrame takes the first frame off. That is nil until all of it is there.
func splitFrame(frames []byte) (first, rest []byte) {
	if len(frames) < headSize || len(frames) < frameSize(frames) {
		return nil, frames
	}
	size := frameSize(frames)
	return frames[:size:size], frames[size:]
}

func isMessage(frame []byte) bool { return frame[headSize-1] == kindDatagram }
